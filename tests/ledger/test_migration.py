"""A ledger of format 1 knows only each data set's total."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fedkg.task.registry import get_task
from fedkg_cli.main import make_app
from fedkg_silo import datasets
from fedkg_silo.home import Home

pytestmark = pytest.mark.promises

RELEASED_FIELDS = {"dataset", "epsilon_spent", "epsilon_with_reserved", "epsilon_cap", "epsilon_left"}
RELEASED_FIELDS |= {"share_left", "delta", "unit", "c"}


@pytest.fixture
def old(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect(tmp_path / "silo/ledger.sqlite")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (1,)
    return tmp_path


def register(home, path, name):
    options = home.registry.now().dataset("poi").options
    dataset = datasets.examine(path, datasets.ReadOptions.parse(options), task="poi", name=name)
    datasets.register(home, dataset)
    return dataset


def test_users_from_before_the_migration_start_from_the_old_total_and_later_ones_from_nothing(old, clock):
    home, path = Home(old / "silo"), old / "poi-data/silos/a.csv"
    total = home.ledger.spent("poi")
    assert home.database.value("PRAGMA user_version") == 2 and total > 0

    def add(user, days_ago):
        moment = clock.now() - timedelta(days=days_ago)
        with path.open("a") as file:
            file.write(f"{user},{moment:%Y-%m-%dT%H:%M:%SZ},place-1,48,11\n")

    def spans(dataset):
        return get_task("poi").unit_spans(datasets.read(home, dataset, strict=True))

    def spent(dataset):
        found = spans(dataset)
        costs = home.balances.costs(home.id_space(dataset), found).spent
        return len(found.ids), np.count_nonzero(np.isclose(costs, total)), np.count_nonzero(costs == 0)

    add("dated-ahead", days_ago=-5)
    dataset = register(home, path, "poi")
    home.balances.note("poi", spans(dataset))
    assert "a-user-0" not in spans(dataset).ids and spent(dataset) == (6, 6, 0)
    clock.advance(30)
    add("back-filled", days_ago=31)
    assert spent(dataset) == (7, 7, 0)
    add("newcomer", days_ago=1)
    assert spent(dataset) == (8, 7, 1)
    assert spent(register(home, Path(shutil.copy(path, old / "copy.csv")), "copy")) == (8, 7, 1)


def test_silo_budget_keeps_its_released_fields_and_speaks_plainly(old):
    def run(*words):
        result = CliRunner().invoke(make_app("silo"), ["silo", "budget", "--home", str(old), *words])
        assert result.exit_code == 0, result.output
        return result.stdout

    [missing_file] = json.loads(run("--json"))
    register(Home(old / "silo"), old / "poi-data/silos/a.csv", "poi")
    [budget], [job] = json.loads(run("--json")), json.loads(run("--json", "--jobs"))
    assert budget.keys() >= RELEASED_FIELDS and (budget["units"], missing_file["up_to_date"]) == (5, False)
    assert missing_file["epsilon_spent"] == budget["epsilon_spent"] == pytest.approx(job["epsilon_spent"])
    assert "5 users can pay for 10 or more jobs" in run()
    assert job["accepted"] in run("--jobs")
