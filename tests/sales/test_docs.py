import re
import tomllib
from pathlib import Path

from fedkg.tasks.sales import serving
from fedkg.tasks.sales.spec import Settings

EXAMPLES = dict(
    re.findall(r"```(\w+)\n(.*?)```", (Path(__file__).parents[2] / "docs/sales.md").read_text("utf-8"), re.S)
)


def test_the_manuals_examples_work():
    names = {}
    exec(EXAMPLES["python"], names)  # noqa: S102
    run = names["run"]
    said = serving.answer(run.models["north"], run.tables["north"], serving.Request.parse(EXAMPLES["json"]))
    assert said.history_rows == len(said.forecasts) == 1
    assert Settings.parse(tomllib.loads(EXAMPLES["toml"])).shared[1].buckets == 16
