"""`data check` and `split`, on the synthetic examples and on files as people download them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from fedkg.errors import InputError
from fedkg.tables.write import write_csv
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.task.split import silo_names
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg_cli.main import make_app


def run(*arguments):
    result = CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def silos(task, folder):
    return {file.stem: get_task(task).read(file) for file in sorted(folder.glob("silos/*"))}


@pytest.fixture(scope="module")
def city(tmp_path_factory):
    get_task("poi").write_demo_data(folder := tmp_path_factory.mktemp("city"))
    return folder


@pytest.fixture(scope="module")
def pooled(city):
    table = CheckIns.concatenate(silos("poi", city).values())
    table = table.select(table.user % 4 == 0)
    columns = table.columns()
    write_csv(
        columns | {"Home District": [user[:-4].upper() for user in columns["user_id"]]}, city / "all.csv"
    )
    return city / "all.csv", table


def test_the_synthetic_city(city):
    tables = silos("poi", city).values()
    assert sorted(len(table.users) for table in tables) == [120, 240, 360, 480]
    assert all(np.ptp([9, 76, *np.diff(table.starts)]) == 67 for table in tables)
    said = run("data", "check", "poi", city / "silos/hillside.csv", "--catalog", city / "catalog.csv")
    assert "units: 120\n" in said
    assert "places: 3,000\n  match_rate: 1.0\n" in said


def test_silos_whose_place_ids_all_differ_give_the_same_units(city):
    reader = get_task("poi")
    context = Context(
        settings=None, public=reader.open_public(reader.pack_public(city / "catalog.csv")), seed=0
    )
    for name, table in silos("poi", city).items():
        renamed = replace(table, place_ids=name + table.place_ids)
        for own, common in zip(reader.units(renamed, context), reader.units(table, context), strict=True):
            assert all(np.array_equal(own.rows[column], common.rows[column]) for column in common.rows)


def test_the_synthetic_retailers(tmp_path):
    get_task("sales").write_demo_data(tmp_path)
    tables = silos("sales", tmp_path).values()
    assert sum(len(table.series) for table in tables) == 210
    assert len({tuple(table.kinds) for table in tables}) == 4
    assert sorted(table.starts[1] for table in tables) == [42, 546, 546, 546]


@pytest.mark.parametrize("by", ["region", "dirichlet", "random", "column:home_district"])
def test_a_split_keeps_every_row_and_divides_no_user(pooled, tmp_path, by):
    file, whole = pooled
    said = json.loads(run("split", "poi", file, "--out", tmp_path, "--silos", 4, "--by", by, "--json"))
    parts = silos("poi", tmp_path)
    assert [(silo["name"], silo["units"]) for silo in said["silos"]] == [
        (n, len(t.users)) for n, t in parts.items()
    ]
    assert sum(len(part.users) for part in parts.values()) == len(whole.users)
    for name, cells in CheckIns.concatenate(parts.values()).columns().items():
        assert np.array_equal(cells, whole.columns()[name])
    catalog = get_task("poi").open_public(get_task("poi").pack_public(tmp_path / "catalog.csv"))
    assert (whole.match(catalog) >= 0).all()
    if by in ("region", "column:home_district"):
        assert said["heterogeneity"] > said["random_heterogeneity"] + 0.2


SALES = "Shop;Day;Takings;State\n" + "".join(f"{at};01/02/2024;1,5;{'ÄÄb/'[at]}\n" for at in range(4))
FLAGS = ("--column", "sales=Takings", "--date-format", "%d/%m/%Y")


def test_a_split_by_column_has_safe_names_and_overwrites_nothing(save, tmp_path):
    command = ("split", "sales", save(SALES), "--out", tmp_path / "out", *FLAGS)
    assert "Heterogeneity" in run(*command, "--by", "column:State")
    parts = silos("sales", tmp_path / "out")
    assert {name: list(part.series) for name, part in parts.items()} == {
        "a": ["0", "1"],
        "b": ["2"],
        "silo": ["3"],
    }
    assert [parts["b"].columns()[name][0] for name in ("date", "sales")] == ["2024-02-01", "1.5"]
    with pytest.raises(InputError, match="not empty"):
        run(*command, "--silos", 2)
    assert silo_names(["../A b", "a_b", "東京", "大阪"]) == ["a-b", "a-b-2", "silo", "silo-2"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--silos", 5], "4 units cannot fill"),
        (["--by", "region", "--silos", 4], "fills only 3"),
        (["--by", "column:city"], "no column 'city'"),
        (["--by", "size"], "choose from"),
        (["--column", "Takings"], "our name, then yours"),
    ],
)
def test_a_refused_split_writes_nothing(save, tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        run("split", "sales", save(SALES), "--out", tmp_path / "out", *FLAGS, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "rows", "units", "first", "last"),
    [
        ("poi foursquare_nyc_getnext.csv", 299, 88, "2012-11-09T21:54:47Z", "2012-11-11T16:37:54Z"),
        ("poi foursquare_tokyo_kaggle.csv", 299, 150, "2012-04-03T18:17:18Z", "2012-04-03T23:02:16Z"),
        (
            "poi foursquare_nyc_tsmc2014.txt --preset foursquare",
            300,
            88,
            "2012-11-09T21:54:47Z",
            "2012-11-11T16:46:32Z",
        ),
        ("poi gowalla_snap.txt --preset snap", 300, 3, "2010-05-22T02:49:04Z", "2010-10-21T00:03:50Z"),
        ("sales walmart_weekly.csv", 6435, 45, "2010-02-05", "2012-10-26"),
        ("sales rossmann_train.csv", 99, 99, "2015-07-31", "2015-07-31"),
        (
            "sales m5_sales_wide.csv --preset m5 --calendar m5_calendar.csv",
            38260,
            20,
            "2011-01-29",
            "2016-04-24",
        ),
    ],
)
def test_files_as_downloaded(real_data, monkeypatch, command, rows, units, first, last):
    monkeypatch.chdir(real_data / "as_downloaded")
    facts = json.loads(run("data", "check", *command.split(), "--json"))
    assert (facts["rows"], facts["units"], facts["first"], facts["last"]) == (rows, units, first, last)
