"""A silo whose data is a query on a real PostgreSQL: Debian's, on loopback, behind a password."""

import csv
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from federations import QUICK, wait_for, write_town
from fedkg.errors import InputError
from fedkg.tables import database
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg_silo.intake import Intake
from lone_silo import Operator, Server

pytestmark = pytest.mark.operations

PASSWORD = "op3n s@same/#%"


class Postgres:
    def __init__(self, folder):
        programs = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
        assert programs, "install Debian's postgresql"
        self.folder, self.programs, self.password_file = folder, programs[-1], folder / "password"
        # PostgreSQL refuses to run as root.
        self.account = {} if os.geteuid() else {"user": "nobody", "group": "nogroup", "extra_groups": []}
        if self.account:
            shutil.chown(folder, "nobody")
        self.password_file.write_text(PASSWORD + "\n")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"postgresql://shop@127.0.0.1:{port}/postgres"
        self.run(
            "initdb", "-Ushop", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--no-locale", "--no-sync"
        )
        with (folder / "data/postgresql.conf").open("a") as settings:
            settings.write(
                f"port = {port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\nfsync = off\n"
                "datestyle = 'German'\ntimezone = 'Asia/Kolkata'\n"
            )

    def run(self, program, *words, check=True):
        command = [self.programs / program, "-D", "data", *words]
        subprocess.run(command, cwd=self.folder, check=check, stdout=subprocess.DEVNULL, **self.account)

    def start(self):
        self.run("pg_ctl", "--log=log", "--timeout=200", "start")

    def stop(self):
        self.run("pg_ctl", "--mode=immediate", "stop", check=False)

    def execute(self, statement, rows=None):
        with psycopg.connect(self.url, password=PASSWORD) as connection, connection.cursor() as cursor:
            cursor.executemany(statement, rows) if rows else cursor.execute(statement)

    def read(self, query, task="poi", options=None, **keywords):
        given = (options or ReadOptions()).model_copy(
            update={"query": query, "password_file": str(self.password_file)}
        )
        return get_task(task).read(self.url, given, **keywords)


@pytest.fixture(scope="module")
def postgres():
    # pytest's own folders are closed to other accounts.
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def test_each_value_is_read_by_itself_whatever_its_type(postgres):
    user = "00000000-0000-4000-8000-00000000000a"
    postgres.execute(
        'CREATE TABLE typed ("User" uuid, poi bigint, ts timestamptz, lat numeric, lon float8);'
        f"INSERT INTO typed VALUES ('{user}', 9007199254740993, '2025-06-01 12:00:00.5+02', 52.125, 0.1)"
    )
    first = postgres.read("typed")
    postgres.execute(
        "INSERT INTO typed VALUES (gen_random_uuid(), 1, 'infinity', 1, 1),"
        " (gen_random_uuid(), 1, '0044-03-15 BC', 'NaN', 1),"
        " (gen_random_uuid(), 1, now(), 1e500, '-Infinity')"
    )
    with_comma = first.options.model_copy(update={"decimal": ","})
    later = (postgres.read("typed", options=each, strict=False) for each in (first.options, with_comma))
    for table in (first, *later):
        found = [value for column in table.columns().values() for value in column]
        assert found == [user, "9007199254740993", "2025-06-01T10:00:00Z", 52.125, 0.1]
    sales = postgres.read(
        "SELECT 'tea' item, date '2025-03-01' + n \"date\", 1.250 * n sales, n = 1 promo"
        " FROM generate_series(1, 2) n WHERE 'a' LIKE '%'; ",
        "sales",
    )
    assert (list(sales.sales), list(sales.numbers["promo"])) == ([1.25, 2.5], [1, 0])


def test_rows_are_one_snapshot_and_nothing_is_written(postgres, monkeypatch):
    postgres.execute(
        "CREATE TABLE moving AS SELECT n user_id, 'x' poi, now() ts FROM generate_series(1, 5) n;"
        "CREATE SEQUENCE counter"
    )
    monkeypatch.setattr(database, "_BLOCK_ROWS", 2)
    blocks = database._blocks

    def while_rows_change(*arguments):
        for block in blocks(*arguments):
            postgres.execute("UPDATE moving SET poi = 'y'")
            yield block

    monkeypatch.setattr(database, "_blocks", while_rows_change)
    table = postgres.read("moving")
    assert (len(table), list(table.place_ids)) == (5, ["x"])
    for query in (
        "DELETE FROM moving RETURNING *",
        "SELECT *, nextval('counter') FROM moving",
        "SELECT 1) q; COMMIT; DELETE FROM moving; COMMIT; SELECT * FROM (SELECT 1",
    ):
        with pytest.raises(InputError, match="the query failed"):
            postgres.read(query)
    assert len(postgres.read("moving")) == 5


def test_the_password_may_come_from_the_environment(postgres, monkeypatch, tmp_path):
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "none"))
    monkeypatch.delenv("PGPASSWORD", raising=False)
    url = f"{postgres.url}#SELECT 1 user_id, 2 poi_id, now() ts"
    with pytest.raises(InputError, match="--password-file"):
        get_task("poi").read(url)
    monkeypatch.setenv("PGPASSWORD", "mistyped")
    with pytest.raises(InputError, match="password authentication failed") as refusal:
        get_task("poi").read(url)
    assert "mistyped" not in str(refusal.value)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert len(get_task("poi").read(url)) == 1


def test_a_silo_trains_on_a_query_refreshes_and_outlasts_an_outage(postgres, federation):
    def add(user):
        postgres.execute(
            f"INSERT INTO visits SELECT '{user}', timestamptz '2025-02-01' + n * interval '1 day', 'place-1'"
            " FROM generate_series(1, 5) n"
        )

    def history_rows(user):
        return server.answer("/recommend", user_id=user)["history_rows"]

    def version():
        return federation.silo("a").registry.now().dataset("poi").version

    federation.data = data = write_town(federation.folder / "data", "abc")
    # The coordinates are in the catalogue alone.
    postgres.execute("CREATE TABLE visits (customer text, visited_at timestamptz, venue text)")
    rows = [row[:3] for row in csv.reader((data / "silos/a.csv").read_text().splitlines()[1:])]
    postgres.execute("INSERT INTO visits VALUES (%s, %s, %s)", rows)
    sources = {name: [data / f"silos/{name}.csv"] for name in "bc"}
    sources["a"] = [
        postgres.url,
        "--query",
        "SELECT * FROM visits",
        "--password-file",
        postgres.password_file,
    ]
    federation.start_coordinator()
    federation.enrol({name: ["--task=poi", "--data", *words] for name, words in sources.items()})
    for name in sources:
        federation.start(name)
    federation.finish(federation.submit(*QUICK), timeout=600)
    assert wait_for(version) == 1
    assert federation.listed("a", "silo", "budget")[0]["epsilon_spent"] > 0
    status = Intake(federation.silo("a"), "poi").status

    with Operator(federation.home("a")) as operator:
        server = Server(operator)
        assert (history_rows("a-user-0"), history_rows("ann")) == (14, 0)
        add("ann")
        assert operator.command("refresh", "--force")[0] == 0
        wait_for(lambda: server.version() == 2 and history_rows("ann") == 5)

        postgres.stop()
        code, printed = operator.command("refresh")
        assert (
            code == InputError.exit_code
            and "cannot connect" in printed
            and "cannot connect" in status().fault
        )
        federation.stop("a")
        federation.start("a")
        wait_for(lambda: federation.log("a").read_text().count('"started"') == 2)
        assert (version(), server.version(), history_rows("ann")) == (2, 2, 5)
        late = Server(operator)
        assert late.call("/recommend", {"user_id": "ann"})[0] == 503
        assert late.answer("/recommend", history=[])["places"]

        postgres.start()
        wait_for(lambda: not status().fault and late.version() == 2)
        add("bob")
        assert operator.command("refresh", "--force")[0] == 0
        wait_for(lambda: server.version() == 3 and history_rows("bob") == 5)
        federation.check()

    kept = b"".join(file.read_bytes() for file in federation.folder.rglob("*") if file.is_file())
    assert PASSWORD.encode() not in kept + printed.encode() and postgres.url.encode() in kept
