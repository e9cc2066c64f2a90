import logging
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedkg
from federations import write_town
from fedkg.audit.cells import hostile_cells_spread
from fedkg.errors import InputError
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.tabular.task import TabularSettings
from fedkg_silo.datasets import examine

TASK = get_task("tabular")
SHARED = [
    {"name": "age", "kind": "number", "low": 0, "high": 100},
    {"name": "plan", "kind": "text", "values": ["1", "Pro"]},
]
CLEAN = "unit_id,label,age,plan\na,1,30.5,Pro\nb,0,,1\na,0,31,\n"


def units_of(file, text, **reading):
    file.write_text(text)
    context = Context(settings=TabularSettings.parse({"shared": SHARED}), public=None, seed=0)
    units = TASK.units(TASK.read(file, **reading), context)
    return {unit.id: repr({name: rows.tolist() for name, rows in unit.rows.items()}) for unit in units}


@pytest.mark.parametrize(
    "text",
    [
        "Our customers\n\nCustomer ID;Label;Age;PLAN\r\na;yes;30,5; pro\r\nb;no;NA;1.0\r\na;no;31;\r\n",
        "plan\tage\tlabel\tpatient_id\nPro\t30.5\tTrue\ta\n\t31\tFalse\ta\n1\t\tFalse\tb\n\t\t1\t\n",
        "unit_id,label,age,plan\na,1,30.5,\uff30ro.\nb,0,,1\na,0,31,\nGrand Total,1,61.5,\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_units(tmp_path, text):
    assert units_of(tmp_path / "messy.csv", text) == units_of(tmp_path / "clean.csv", CLEAN)


def test_without_ids_a_final_total_is_refused_and_an_ordinary_label_is_read(tmp_path):
    rows = "plan,age,label\nPro,30,1\n1,31,0\n"
    with pytest.raises(InputError, match="data row 3: plan 'Total' looks like a total"):
        units_of(tmp_path / "rows.csv", rows + "Total,61,1\n")
    assert len(units_of(tmp_path / "rows.csv", rows + "total,61,1\ntotal,40,0\n")) == 4


ROW = st.sampled_from(["1,30,Pro", "0,30,Pro", "1,,1", "1,old,Pro", "maybe,3,x", '1,"3,Pro', "1,2,3,4"])


@pytest.mark.promises
@given(rows=st.lists(ROW, max_size=8), added=ROW, place=st.integers(0, 8))
def test_without_ids_one_more_row_anywhere_is_at_most_one_more_unit(tmp_path_factory, rows, added, place):
    file = tmp_path_factory.getbasetemp() / "rows.csv"
    file.write_text("label,age,plan\n1,30,Pro\n")
    reading = {"options": TASK.read(file).options, "strict": False}
    before, after = (
        units_of(file, "\n".join(["label,age,plan", *lines, ""]), **reading)
        for lines in (rows, [*rows[:place], added, *rows[place:]])
    )
    assert before.items() <= after.items() and len(after) - len(before) <= 1
    assert max(Counter(after.values()).values(), default=0) >= rows.count("1,30,Pro")


@pytest.mark.promises
def test_one_units_cells_do_not_change_how_anothers_are_read():
    assert not hostile_cells_spread(TASK)


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        (CLEAN, {"target": "left"}, "no column 'left', the target, among 'label'"),
        (CLEAN + "c,maybe,3,1\n", {}, "label 'maybe' is not a number"),
        (CLEAN + "c,2,3,1\n", {}, "unit_id 'c': label '2' is neither 0 nor 1"),
        (CLEAN, {"objective": "multiclass", "classes": [1, 2, 3]}, "label '0' is not one of the classes"),
        (CLEAN, {"objective": "multiclass"}, "multiclass needs its classes"),
        (CLEAN, {"target": "plan", "objective": "regression", "shared": SHARED[:1]}, "'Pro' is not a number"),
        (
            CLEAN,
            {"shared": [{"name": "plan", "kind": "number"}]},
            "plan 'Pro' is not a number, as the column",
        ),
        (CLEAN, {"shared": [{"name": "city", "kind": "text"}]}, "no column 'city', which is declared"),
        (CLEAN, {"shared": [{"name": "Label", "kind": "text"}]}, "cannot be a shared column"),
        (CLEAN, {"shared": [{"name": "plan", "kind": "text", "features": 3}]}, "a task of your own"),
        (CLEAN, {"shared": []}, "at least one column in `shared`"),
        ("unit_id,label,age,plan\na,,3,1\n", {}, "blank in every row"),
        ("label\n1\n", {}, "at least 2 columns"),
    ],
)
def test_bad_input_is_named_before_any_step(tmp_path, text, settings, cause):
    (file := tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        fedkg.simulate(
            "tabular", {"a": file, "b": file}, settings={"shared": SHARED} | settings, progress=pytest.fail
        )


def test_a_table_is_checked_against_a_jobs_settings_but_never_at_a_job(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(TabularSettings.parse({"shared": SHARED}).to_toml())
    (file := tmp_path / "a.csv").write_text(CLEAN + "c,1,130,gold\n")
    with caplog.at_level(logging.WARNING):
        options = TASK.read(file, fedkg.ReadOptions(job_settings="job.toml")).options
    assert "clipped to 0 to 100 in 1 rows" in caplog.text and "such as 'gold'" in caplog.text
    monkeypatch.chdir("/")
    file.write_text(CLEAN + "c,7,3,1\n")
    with pytest.raises(InputError, match="neither 0 nor 1"):
        TASK.read(file, options)
    assert len(TASK.read(file, options, strict=False)) == 4


def test_joining_takes_a_file_for_this_task_only_when_told(tmp_path):
    (file := tmp_path / "a.csv").write_text(CLEAN)
    town = write_town(tmp_path / "town", "a") / "silos/a.csv"
    assert examine(town, fedkg.ReadOptions(), task=None, name=None).task == "poi"
    with pytest.raises(InputError, match=r"add --task .*tabular"):
        examine(file, fedkg.ReadOptions(), task=None, name=None)
    assert examine(file, fedkg.ReadOptions(), task="tabular", name=None).task == "tabular"
