"""At a job, a unit's rows are the same whichever other units the file holds, and whatever theirs say."""

import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fedkg.errors import InputError
from fedkg.tables import delimited
from fedkg.tables.options import ReadOptions
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.poi.common.catalog import Catalog

pytestmark = pytest.mark.promises

quick = settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
CATALOG = Catalog(
    np.array(["p", "x"], object), np.array([1.0, 3.0]), np.array([2.0, 2.0]), np.full(2, -1), ()
)
# A job may declare any column as either kind.
CONTEXTS = [
    Context(settings=SimpleNamespace(shared=shared), public=CATALOG, seed=0)
    for kind in ("number", "text")
    for shared in [[SimpleNamespace(name=name, kind=kind) for name in ("price", "label")]]
]

DATES = ["13/01/2024", "01/02/2024", "01/13/2024", "2024-01-20", "2024-01-13T23:00:00-05:00", "9999-12-31"]
DATES += ["2024-01-13T10:00:00Z", "infinity".ljust(20)]
JUNK = [
    "",
    " ",
    "abc",
    "1e999",
    '"1,5"',
    "1,5",
    "\0",
    "\udcff",
    "\ufeff",
    '"a"b',
    '"two\nlines"',
    "x" * 10_001,
    '"open',
    '"',
    '12"',
    '"\nstarts with a line break"',
]
# The registered file, and the cells that later rows draw from.
CASES = {
    "poi": (
        "user_id,poi_id,timestamp,latitude,longitude,category,tz_offset_min\na,p,13/01/2024,1,2,Bar,60\n",
        [
            ["p", "q", "r"],
            DATES,
            ["1", "3.0001", "-0", "95"],
            ["2", "0"],
            ["Bar", "BAR"],
            ["60", "Asia/Tokyo"],
        ],
    ),
    "sales": (
        "series_id,date,sales,price,label\na,13/01/2024,1,2.5,x\n",
        [DATES, ["1", "2", "(3)"], ["2.5", "1.234"], ["x", "1"]],
    ),
}


def rows_of(task, unit):
    cells = [st.sampled_from(usual) for usual in CASES[task][1]]
    tidy = st.tuples(st.just(unit), *cells).map(list)
    spoilt = st.builds(
        lambda row, at, junk: [*row[:at], junk, *row[at + 1 :]],
        tidy,
        st.integers(1, len(cells) + 1),
        st.sampled_from(JUNK),
    )
    row = st.one_of(tidy, tidy, spoilt).map(",".join)
    return st.lists(st.builds(str.__add__, row, st.sampled_from(["\n"] * 6 + ["\r\n", "\r"])), max_size=5)


def quotes_are_closed(rows):
    return not any(row.count('"') % 2 and ',"' in row for row in rows)


def rows_by_unit(task, table):
    units = {}
    for context in CONTEXTS:
        for unit in get_task(task).units(table, context):
            for name, values in unit.rows.items():
                units.setdefault(unit.id, {})[name, values.dtype.kind] = repr(values.tolist())
    return units


@pytest.fixture
def units_at_a_job(save):
    registered = {}

    def read(task, rows):
        reader, text = get_task(task), CASES[task][0]
        if task not in registered:
            registered[task] = reader.read(save(text)).options
        file = save("".join([text.splitlines()[0], "\n", *rows]).encode(errors="surrogateescape"))
        table = reader.read(file, registered[task], strict=False)
        assert table.options == registered[task]
        assert table.stats.rows == len(table) + table.stats.set_aside.total()
        return rows_by_unit(task, table)

    return read


@pytest.mark.parametrize("task", CASES)
@quick
@given(draws=st.data())
def test_other_units_change_nothing(units_at_a_job, task, draws):
    own, others = (
        draws.draw(rows_of(task, "m").filter(quotes_are_closed)),
        draws.draw(rows_of(task, "a")) + draws.draw(rows_of(task, "z")),
    )
    together = units_at_a_job(task, draws.draw(st.permutations(own + others)))
    assert together.get("m") == units_at_a_job(task, own).get("m")


@quick
@given(label=st.text(',"\n\r x', max_size=6))
@example(label='"never closed')
@example(label="x" * 600_000)
@example(label='"' + "x" * 200_000)
def test_a_broken_row_takes_no_neighbour_with_it(units_at_a_job, label):
    own = ["m,13/01/2024,1,2,x\n", 'm,15/01/2024,1,2,"y, z"\n']
    together = units_at_a_job("sales", [f"a,13/01/2024,1,2,{label}\n", *own])
    assert together["m"] == units_at_a_job("sales", own)["m"]


def test_repeats_are_resolved_within_their_series(units_at_a_job):
    rows = ["a,13/01/2024,1,,x\n"] * 2 + ["a,14/01/2024,2,,x\n", "a,14/01/2024,3,,x\n", "b,14/01/2024,4,,x\n"]
    assert {unit: own["sales", "f"] for unit, own in units_at_a_job("sales", rows).items()} == {
        "a": "[1.0]",
        "b": "[4.0]",
    }


def test_a_job_never_detects_formats(save):
    with pytest.raises(InputError, match="not settled"):
        get_task("sales").read(save(CASES["sales"][0]), ReadOptions(), strict=False)


@pytest.mark.parametrize("task", CASES)
def test_stray_quotation_marks_swallow_no_row(units_at_a_job, monkeypatch, task):
    """Wherever the other unit's lines fall, also across the reader's blocks."""
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 500)
    draw = random.Random(0)
    row = {"poi": "{},p,13/01/2024,1,2,{},60\n", "sales": "{},13/01/2024,1,2,{}\n"}[task].format
    labels = ["x", '"y, z"', '12"', '"two\nlines"', '"\nx"', '"x\n"', '"a ""b""\n\nc"']
    own = [row(f"m{at}", draw.choice(labels)) for at in range(300)]
    expected = units_at_a_job(task, own)
    assert len(expected) == len(own)
    strays = [row("z", '"Joe'), row("z", 's 12"'), row("z", '"'), '"\n', '"z\n', 'z"\n', 'z,"\n', '",60\n']
    for _ in range(10):
        rows = own.copy()
        for stray in draw.choices(strays, k=100):
            rows.insert(draw.randrange(len(rows)), stray)
        together = units_at_a_job(task, rows)
        assert {unit: together.get(unit) for unit in expected} == expected


# Each unit writes in one style. The first of each list is the commonest.
STYLES = {
    "date": [
        ["01/02/2024", "03/02/2024"],
        ["13/02/2024", "20/02/2024"],
        ["02/13/2024", "02/20/2024"],
        ["2024-02-05", "2024-03-04"],
        ["2024-02-05", "2024-02-06"],
        ["01/01/2024", "02/02/2024"],
        ["01-02-24", "31-01-32"],
    ],
    "number": [["1.234", "2"], ["1", "2"], ["1,234", "7"], ["1,5", "2,5"], ["1.5", "2"], ["1.234,5", ""]],
    "label": [
        ["yes", "no"],
        ["maybe", "no"],
        ["1.50", "2"],
        ["1,5", "2,5"],
        ["007", "1"],
        ["0", ""],
        ["1.234", "a"],
    ],
}


@pytest.mark.parametrize("task", CASES)
def test_one_unit_cannot_change_how_others_are_registered(save, task):
    draw = random.Random(0)

    def style(rank):
        return [STYLES[kind][draw.randrange(len(STYLES[kind]))] for kind in ("date", "number", "label")][rank]

    def lines(unit, date, number, label):
        cells = {
            "poi": [["p"] * 2, date, number, number, label, ["60"] * 2],
            "sales": [date, number, label, label],
        }
        return [[unit, *row] for row in zip(*cells[task], strict=True)]

    def registered(rows, separator):
        rows = [CASES[task][0].splitlines()[0].split(","), *rows]
        file = save("".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in rows))
        try:
            table = get_task(task).read(file)
        except InputError:
            return None
        at_a_job = get_task(task).read(file, table.options, strict=False)
        assert rows_by_unit(task, at_a_job) == rows_by_unit(task, table)
        return rows_by_unit(task, table), getattr(table, "frequency", None)

    compared = 0
    for _ in range(150):
        separator, usual = draw.choice(",;"), [style(rank) for rank in range(3)]
        others = [row for unit in "abc"[: draw.randint(1, 3)] for row in lines(unit, *usual)]
        if not (without := registered(others, separator)):
            continue
        for _ in range(4):
            odd = [style(rank) if draw.random() < 0.5 else each for rank, each in enumerate(usual)]
            if with_one := registered(others + lines("z", *odd), separator):
                del with_one[0]["z"]
                assert with_one == without
                compared += 1
    assert compared > 100


def test_one_unit_cannot_move_the_header(save):
    table = get_task("sales").read(
        save("series_id;date;sales;label\na;2024-01-13;1;x\nz;2024-01-13;1;,id,ds,y\n")
    )
    assert list(table.series) == ["a", "z"]


def test_a_first_user_cannot_pass_for_another_kind_of_file(save):
    rows = "{}\t2010-10-19T23:55:27Z\t30.2\t-97.7\t22\n".format
    options = get_task("poi").read(save(rows("m")), ReadOptions(preset="snap")).options
    assert list(get_task("poi").read(save(rows("PAR1") + rows("m")), options, strict=False).users) == [
        "PAR1",
        "m",
    ]


@pytest.mark.parametrize("odd", ["maybe", None, 2.5, [1]])
def test_the_type_of_a_column_in_a_frame_changes_no_cell(odd):
    own = {"series_id": 7, "date": pd.Timestamp("2024-01-13"), "sales": 1.234, "price": 3, "label": True}
    reader = get_task("sales")
    alone = reader.read(pd.DataFrame([own]))
    for name in own:
        frame = pd.DataFrame([own, own | {"series_id": 8, name: odd}])
        together = reader.read(frame, alone.options, strict=False)
        assert rows_by_unit("sales", together)["7"] == rows_by_unit("sales", alone)["7"]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
@pytest.mark.parametrize("time", [2**63 - 1, -(2**63) + 1, 2**58, None])
def test_no_value_in_parquet_stops_a_job(tmp_path, zone, time):
    table = pa.table(
        {
            "series_id": pa.array([b"m", b"\xff"]).view(pa.string()),
            "date": pa.array([1705140000 * 10**6, time], pa.timestamp("us", zone)),
            "sales": [1.0, float("inf")],
            "price": [float("nan"), float("-inf")],
        }
    )
    pyarrow.parquet.write_table(table[:1], file := tmp_path / "sales")
    alone = get_task("sales").read(file)
    pyarrow.parquet.write_table(table, file)
    together = get_task("sales").read(file, alone.options, strict=False)
    assert rows_by_unit("sales", together) == rows_by_unit("sales", alone)


@pytest.mark.parametrize("cells", [["n/a"], ["1,5"], ["1", "1.0"]])
def test_the_type_that_one_series_gave_a_column_changes_no_later_row_of_another(tmp_path, cells):
    task, path, seen = get_task("sales"), tmp_path / "sales.csv", []
    later = "".join(f'other,2024-01-02,4,"{cell}"\n' for cell in cells)
    for one_more in "", "target,2024-01-01,3,7\n":
        path.write_text(f"series_id,date,sales,promo\nother,2024-01-01,3,0\n{one_more}")
        options = task.read(path).options
        path.write_text(path.read_text() + later)
        table = task.read(path, options, strict=False).only("other")
        columns = table.day, table.column("promo", "number"), table.column("promo", "text")
        seen.append((options.kinds["promo"], str([each.tolist() for each in columns])))
    assert (seen[0][0], seen[1][0]) == ("text", "number") and seen[0][1] == seen[1][1]


LINE = "series_id,date,sales,price,label"
# The registered file's rows, and its options.
RESHAPED = {
    "zeros": ([LINE, "a,2024-01-13,1,2.5,x"], {"missing": "zero"}),
    "orders": ([LINE, "a,2024-01-13,1,2.5,x"], {"orders": True}),
    "orders by week": ([LINE, "a,2024-01-13,1,2.5,x"], {"orders": True, "frequency": "weekly"}),
    "days by month": ([LINE, "a,2024-01-13,1,2.5,x", "a,2024-01-14,1,2,x"], {"frequency": "monthly"}),
    "whole weeks": (
        [LINE, "a,2024-01-13,1,2,x"],
        {"frequency": "weekly", "sum_from": "daily", "missing": "unknown"},
    ),
    "weeks": ([LINE, "a,2024-01-13,1,2.5,x"], {"frequency": "weekly", "missing": "zero"}),
    "numbered": ([LINE, "a,3,1,2.5,x"], {"start_date": "2024-01-01", "frequency": "daily"}),
    "wide": (
        ["series_id,2024-01-13,2024-01-15,price,label", "a,1,1,2.5,x"],
        {"missing": "zero", "frequency": "daily"},
    ),
    "joined": (["series_id,date,sales,x,y", "a,2024-01-13,1,2.5,x"], {"orders": True, "join": True}),
}


def drawn_lines(draw, unit, count, *, wide=False, odd=()):
    days = ["2024-01-06", "2024-01-10", "2024-01-13", "2024-01-13 09:30", "2024-01-20", "2024-03-01", "4"]
    cells = [
        ["1", "7", ""] if wide else days,
        ["1", "2", "-", "(3)", ""],
        ["2.5", "0.1", "", "n/a"],
        ["x", "1", "3"],
    ]
    return [",".join([unit, *(draw.choice([*usual * 3, *odd]) for usual in cells)]) for _ in range(count)]


@pytest.mark.parametrize("case", RESHAPED)
def test_reshaping_keeps_units_apart(save, case):
    (header, *registered), given = RESHAPED[case]
    draw, task, joined = (
        random.Random(0),
        get_task("sales"),
        save("series_id,date,price,label\na,2024-01-13,1,x"),
    )
    given = given | {"join": joined} if "join" in given else given
    options = task.read(save("\n".join([header, *registered])), ReadOptions(**given)).options
    options = ReadOptions.parse(options.model_dump_json())

    def seen(lines, more):
        joined.write_bytes("\n".join(["series_id,date,price,label", *more]).encode(errors="surrogateescape"))
        file = save("\n".join([header, *lines]).encode(errors="surrogateescape"))
        return rows_by_unit("sales", task.read(file, options, strict=False)).get("m")

    def without_sales(lines):
        return [",".join(line.split(",")[:2] + line.split(",")[3:]) for line in lines]

    odd, compared = [*JUNK[:9], "1901-01-01", "2199-12-31", "Total", "9999", "1e308"], 0
    for _ in range(15):
        own, prices = (
            drawn_lines(draw, "m", 1 if case == "wide" else 5, wide=case == "wide"),
            drawn_lines(draw, "m", 3),
        )
        others = [line for unit in ("a", "z", "", "Total") for line in drawn_lines(draw, unit, 3, odd=odd)]
        together = own.copy()
        for line in [*others, header]:
            together.insert(draw.randint(0, len(together)), line)
        alone = seen(own, without_sales(prices))
        assert seen(together, without_sales(others + prices)) == alone
        compared += alone is not None
    assert compared > 10


def test_the_type_of_a_column_changes_no_sum(save):
    file, task = save(f"{LINE}\nm,2024-01-13,1,2,1\nm,2024-01-13,3,10,4"), get_task("sales")
    stored = task.read(file, ReadOptions(orders=True)).options
    labels = stored.model_copy(update={"kinds": {"price": "text", "label": "text"}})
    as_numbers, as_labels = (
        rows_by_unit("sales", task.read(file, each, strict=False)) for each in (stored, labels)
    )
    assert as_numbers == as_labels and as_labels["m"]["column.price", "f"] == "[8.0]"


@pytest.mark.parametrize("frequency", ["daily", "weekly"])
def test_a_job_for_one_year_reads_no_order_from_another(save, frequency):
    task, start, end = get_task("sales"), *(pd.Timestamp(year).timestamp() for year in ("2025", "2026"))
    inside = [f"m,2025-{date},1,2,x" for date in ("01-02", "02-03", "03-05", "06-01", "12-30")]

    def seen(lines):
        table = task.read(save("\n".join([LINE, *lines])), ReadOptions(orders=True, frequency=frequency))
        return rows_by_unit("sales", task.within(table, start, end))

    assert seen(inside) == seen(["m,2024-12-30,9,9,y", *inside, "m,2026-01-02,9,9,y", "m,2026-03-01,9,9,y"])


def test_a_job_carries_no_label_down(units_at_a_job):
    own = ["m,13/01/2024,1,2,x\n"]
    assert units_at_a_job("sales", [*own, ",14/01/2024,5,2,x\n"]) == units_at_a_job("sales", own)


def test_the_columns_of_a_wide_table_stay_apart(tmp_path):
    task, file = get_task("sales"), tmp_path / "wide"
    own = {"date": ["2024-01-01", "2024-01-02", "2024-01-03"], "m": [1, None, 3]}
    pyarrow.parquet.write_table(pa.table(own | {"z": [1, 2, 3]}), file)
    registered = task.read(file, ReadOptions(missing="zero", frequency="daily"))
    assert task.unfit_for_jobs(registered) is None
    odd = {"z": ["1,5", '"', "Total"], "M": [None, 2.5, None], "sales": [[1], None, None], "": [1, 2, 3]}
    pyarrow.parquet.write_table(pa.table(odd | own), file)
    later = task.read(file, registered.options, strict=False)
    assert rows_by_unit("sales", later)["m"] == rows_by_unit("sales", registered)["m"]
    pyarrow.parquet.write_table(pa.table({"date": own["date"]}), file)
    assert len(task.read(file, registered.options, strict=False)) == 0
