"""Queries, on SQLite. tests/operations/test_postgresql.py has PostgreSQL."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from fedkg.errors import InputError
from fedkg.tables import database
from fedkg.tables.options import ReadOptions
from fedkg.tasks.poi.data.tables import read
from fedkg_cli.main import make_app
from fedkg_silo import datasets

TIME = "2025-06-01T10:00:00Z"
VISITS = ReadOptions(query="SELECT * FROM visits -- all of them\n;")


def insert(file, *rows):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.executemany("INSERT INTO visits VALUES (?, ?, ?, ?, ?)", rows)


@pytest.fixture
def file(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "shop 100%.db")) as connection:
        connection.executescript(
            "CREATE TABLE visits (user, poi, time, lat, lon);"
            "CREATE TABLE places AS SELECT 'x' id, 'POINT (13 52)' geom"
        )
    insert(file, (7, "x", TIME, 52.125, 13), (7.0, "y", TIME, "52.5", None), ("007", "x", TIME, 52, 13))
    return file


def test_two_tables_of_one_database(file):
    words = [
        "data",
        "check",
        "poi",
        f"sqlite:///{file}",
        "--query=visits",
        f"--catalog=sqlite:///{file}#places",
    ]
    facts = json.loads(CliRunner().invoke(make_app(), [*words, "--json"], catch_exceptions=False).stdout)
    assert (facts["kept"], facts["units"], facts["catalog"]["rows_by_id"]) == (3, 2, 2)
    assert list(read(file, VISITS).users) == ["007", "7"]


def test_a_registration_holds_from_any_folder(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    dataset = datasets.examine(f"sqlite:///{file.name}", VISITS, task="poi", name=None)
    assert (dataset.path, dataset.is_query) == (f"sqlite:///{file}", True)


@pytest.mark.parametrize("odd", ["text", b"\xff\0", 0.5, 2**62, float("inf"), None, "1,5"])
def test_no_value_changes_how_another_users_is_read(file, odd, monkeypatch):
    monkeypatch.setattr(database, "_BLOCK_ROWS", 2)
    options = read(file, ReadOptions(query="SELECT * FROM visits ORDER BY rowid DESC")).options
    before = read(file, options, strict=False)
    insert(file, (odd, "x", TIME, 1, 2), ("eve", odd, TIME, odd, odd), ("eve", "x", odd, 1, 2))
    after = read(file, options, strict=False)
    after = after.select(after.user == list(after.users).index("7")).compact()
    assert str(after.columns()) == str(before.select(before.user == 1).compact().columns())


@pytest.mark.parametrize(
    "query",
    ["DELETE FROM visits RETURNING *", "SELECT 1; DROP TABLE visits", "VACUUM INTO 'a'", "ATTACH 'b' AS b"],
)
def test_a_query_writes_nothing(file, query, monkeypatch):
    monkeypatch.chdir(file.parent)
    before = file.read_bytes()
    with pytest.raises(InputError, match="the query failed"):
        read(file, ReadOptions(query=query))
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_slips_are_named(file, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    for source, options, message in (
        (file, None, "needs a query"),
        (file, ReadOptions(query="visit"), "no such table: visit"),
        (f"sqlite:///{file}2", VISITS, "No such file"),
        (save("user,poi,time\n"), VISITS, "--query does not apply"),
        ("mysql://127.0.0.1:1/shop", VISITS, "cannot read from mysql://"),
        ("postgresql://127.0.0.1:1/shop", VISITS, r"pip install 'psycopg\[binary\]'"),
    ):
        with pytest.raises(InputError, match=message):
            read(source, options)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:sesame@127.0.0.1:1/shop",
        "postgresql://ann@team:1#se/sesame?@127.0.0.1:1/shop",
        "postgresql+psycopg2://:open sesame@127.0.0.1:1/shop",
        "postgres://127.0.0.1:1/shop?user=ann&pass%77ord=sesame",
        "postgresql:/ann:sesame@127.0.0.1:1/shop",
        "mysql://ann:sesame@127.0.0.1:1/shop",
        "host=127.0.0.1 password = sesame",
    ],
)
def test_a_url_with_a_password_is_refused_and_not_repeated(url):
    for use in (read, lambda *given: datasets.examine(*given, task=None, name=None)):
        with pytest.raises(InputError, match="--password-file") as refusal:
            use(url, VISITS)
        assert "sesame" not in str(refusal.value)
