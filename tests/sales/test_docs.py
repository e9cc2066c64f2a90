import tomllib

from fedkg.tasks.sales import serving
from fedkg.tasks.sales.config import Settings


def test_the_manuals_examples_work(run_manual):
    names, blocks = run_manual("sales.md")
    run = names["run"]
    said = serving.answer(run.models["north"], run.tables["north"], serving.Request.parse(blocks["json"]))
    assert said.history_rows == len(said.forecasts) == 1
    assert Settings.parse(tomllib.loads(blocks["toml"])).shared[1].buckets == 16
