import tomllib

from fedkg.tasks.sales import serving
from fedkg.tasks.sales.config import SalesSettings


def test_the_manuals_examples_work(run_manual):
    names, blocks = run_manual("sales.md")
    run = names["run"]
    result = serving.answer(run.models["north"], run.tables["north"], serving.Request.parse(blocks["json"]))
    assert result.history_rows == len(result.forecasts) == 1
    assert SalesSettings.parse(tomllib.loads(blocks["toml"])).shared[1].buckets == 16
