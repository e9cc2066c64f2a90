"""At a job, a unit's rows are the same whichever other units the file holds, and whatever theirs say."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from fedkg.errors import InputError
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
SHARED = [SimpleNamespace(name="price", kind="number"), SimpleNamespace(name="label", kind="text")]
CONTEXT = Context(settings=SimpleNamespace(shared=SHARED), public=CATALOG, seed=0)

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
        assert table.tally.rows == len(table) + table.tally.set_aside.total()
        units = reader.units(table, CONTEXT)
        return {
            unit.id: {name: repr(values.tolist()) for name, values in unit.rows.items()} for unit in units
        }

    return read


@pytest.mark.parametrize("task", CASES)
@quick
@given(draws=st.data())
def test_other_units_change_nothing(units_at_a_job, task, draws):
    own, others = (
        draws.draw(rows_of(task, "m")),
        draws.draw(rows_of(task, "a")) + draws.draw(rows_of(task, "z")),
    )
    together = units_at_a_job(task, draws.draw(st.permutations(own + others)))
    assert together.get("m") == units_at_a_job(task, own).get("m")


@quick
@given(label=st.text(',"\n\r x', max_size=6))
@example(label='"never closed')
@example(label="x" * 600_000)
@example(label='"' + "x" * 200_000)
@example(label='"\nm,14/01/2024,9,9,forged\n"')
def test_a_broken_row_takes_no_neighbour_with_it(units_at_a_job, label):
    own = ["m,13/01/2024,1,2,x\n", 'm,15/01/2024,1,2,"y, z"\n']
    together = units_at_a_job("sales", [f"a,13/01/2024,1,2,{label}\n", *own])
    assert together["m"] == units_at_a_job("sales", own)["m"]


def test_repeats_are_resolved_within_their_series(units_at_a_job):
    rows = ["a,13/01/2024,1,,x\n"] * 2 + ["a,14/01/2024,2,,x\n", "a,14/01/2024,3,,x\n", "b,14/01/2024,4,,x\n"]
    assert {unit: own["sales"] for unit, own in units_at_a_job("sales", rows).items()} == {
        "a": "[1.0]",
        "b": "[4.0]",
    }


def test_a_job_never_detects_formats(save):
    with pytest.raises(InputError, match="not settled"):
        get_task("sales").read(save(CASES["sales"][0]), ReadOptions(), strict=False)
