import re
from pathlib import Path

from fedkg.tasks.poi import serving

BLOCKS = dict(
    re.findall(r"```(\w+)\n(.*?)```", (Path(__file__).parents[2] / "docs/places.md").read_text("utf-8"), re.S)
)


def test_the_examples_run():
    names = {}
    exec(BLOCKS["python"], names)  # noqa: S102
    run = names["run"]
    response = serving.answer(run.models["north"], run.tables["north"], serving.Request.parse(BLOCKS["json"]))
    assert [place.poi_id for place in response.places] == ["cafe", "office"]
