"""The empirical audit passes this build, and catches builds that are broken on purpose."""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from federations import write_town
from fedkg.audit import audit, canaries, cells
from fedkg.engine.independence import Effect
from fedkg.privacy import clipping, population, release
from fedkg.privacy.batching import UnitBatch
from fedkg.privacy.population import Population
from fedkg.tables import delimited
from fedkg.task.registry import get_task
from fedkg.task.units import Units
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.sales.data.table import SalesTable
from fedkg_cli.main import main
from fedkg_crypto.masks import Masks

pytestmark = pytest.mark.promises

SHORT = {"rounds": 2, "steps": 6, "stgan": False}


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return write_town(tmp_path_factory.mktemp("audit"), "a", users=30)


@pytest.mark.parametrize(("task", "epsilon"), [("poi", 4), ("sales", 1), ("statistics", 4)])
def test_the_audited_lower_bound_stays_under_the_claimed_epsilon(task, epsilon):
    words = "-m", "fedkg_cli", "audit", task, f"--epsilon={epsilon}", "--json"
    found = json.loads(subprocess.check_output([sys.executable, *words]))
    assert found["claimed"]["epsilon"] == pytest.approx(epsilon) and not found["faults"]
    assert max(found["lower_bounds"].values()) <= epsilon
    # An audit that found nothing would pass any build.
    assert found["lower_bounds"]["the totals, less the colluder's noise"] > epsilon / 10
    assert found["lower_bounds"]["one real unit"] > epsilon / 2


def no_clipping(patch):
    patch.setattr(clipping, "_NORM_MARGIN", np.inf)


def a_quarter_of_the_noise(patch):
    draw = release.rounded_gaussian
    patch.setattr(release, "rounded_gaussian", lambda centres, deviation: draw(centres, deviation / 4))


def seed_the_noise(patch, seed_of):
    """From (the step's number, the silo's place in the cohort, the cohort's keys)."""
    make, places = release.make_release, {}

    def seeded(request, population, masks):
        place = places.setdefault(id(masks.pairs), (len(places) % canaries.MEMBERS, masks))[0]
        rng = np.random.default_rng(seed_of(request.step.index, place, int.from_bytes(masks.transcript)))
        patch.setattr(
            release,
            "rounded_gaussian",
            lambda centres, deviation: rng.normal(centres, deviation).round().astype(int),
        )
        return make(request, population, masks)

    patch.setattr(canaries, "make_release", seeded)


def noise_reused_at_every_step(patch):
    seed_the_noise(patch, lambda step, silo, cohort: [silo, cohort])


def noise_reused_by_every_silo(patch):
    seed_the_noise(patch, lambda step, silo, cohort: [step, cohort])


def noise_reused_in_every_job(patch):
    seed_the_noise(patch, lambda step, silo, cohort: [step, silo])


def no_masks(patch):
    patch.setattr(Masks, "apply", lambda *_: None)


def a_personal_statistic_in_a_release(patch):
    """Each user's check-ins are read as visits to the places that rank so in the silo's own popularity."""
    honest = get_task("poi").units

    def units(table, context):
        popularity = FeatureStore.of(table, context.public, None, 0).counts.popularity
        rank, found = popularity.argsort().argsort().astype(np.int32), honest(table, context)
        return Units(found.ids, lambda n: {**found.rows_of(n), "place": rank[found.rows_of(n)["place"]]})

    patch.setattr(get_task("poi"), "units", units)


@pytest.mark.parametrize("epsilon", [1, 4])
@pytest.mark.parametrize(
    ("fault", "attack"),
    [
        (no_clipping, "the totals, less the colluder's noise"),
        (a_quarter_of_the_noise, "the totals, less the colluder's noise"),
        (noise_reused_at_every_step, "the difference between steps"),
        (noise_reused_by_every_silo, "the difference between silos' noise"),
        (noise_reused_in_every_job, "the difference between two jobs"),
        (a_personal_statistic_in_a_release, "one real unit"),
    ],
)
def test_the_audit_catches_a_broken_build(town, monkeypatch, fault, attack, epsilon):
    fault(monkeypatch)
    # The other tests run these two, which take most of the time.
    monkeypatch.setattr("fedkg.audit.worst_effect", lambda *_: Effect(0, 0))
    monkeypatch.setattr(cells, "hostile_cells_spread", lambda _: False)
    found = audit("poi", town, epsilon=epsilon, runs=2, settings=SHORT)
    assert found.lower_bounds[attack] > epsilon and attack in found.faults


def test_the_audit_catches_missing_masks(town, monkeypatch):
    no_masks(monkeypatch)
    assert audit("poi", town, runs=5, settings=SHORT).faults == ["one silo's release by itself"]


def test_the_audit_catches_a_scaler_fitted_on_the_silo_however_little_it_leaks(town, monkeypatch):
    honest = get_task("poi").units

    def units(table, context):
        start = int(table.time.mean()) if len(table) else 0
        return honest(replace(table, time=table.time - start), context)

    monkeypatch.setattr(get_task("poi"), "units", units)
    assert "units depend on each other" in audit("poi", town, runs=1, settings=SHORT).faults


def a_cache_filled_by_the_first_unit(patch):
    """The stage is prepared with whatever the state is when its first unit turns up."""
    clipped_sum, inputs_of = Population.clipped_sum, Population._inputs_of

    def remembering(population, step, state, query):
        population.latest = state
        return clipped_sum(population, step, state, query)

    def late(population, unit, key):
        current = population._current
        if getattr(population, "filled", None) is not current:
            population.filled = current
            vars(current)["prepared"] = current.stage.prepare(population._context, population.latest)
        return inputs_of(population, unit, key)

    patch.setattr(Population, "clipped_sum", remembering)
    patch.setattr(Population, "_inputs_of", late)


def overflowed_units_encoded_under_a_later_state(patch):
    batches = Population.batches

    def afresh(population, step, state):
        if step.in_stage >= population._groups:
            vars(population._current)["prepared"] = step.stage.prepare(population._context, state)
        return batches(population, step, state)

    patch.setattr(Population, "batches", afresh)


def rows_in_order_of_arrival(patch):
    def batched(units):
        by_shape = defaultdict(list)
        for unit in units:
            by_shape[tuple(array.shape for array in unit.inputs.values())].append(unit)
        return (UnitBatch.of([*alike, *[None] * (-len(alike) % 16)]) for alike in by_shape.values())

    patch.setattr(population, "batched", batched)


@pytest.mark.parametrize(
    "fault",
    [
        a_cache_filled_by_the_first_unit,
        overflowed_units_encoded_under_a_later_state,
        rows_in_order_of_arrival,
    ],
)
def test_the_audit_catches_units_that_depend_on_each_other(town, monkeypatch, capsys, fault):
    fault(monkeypatch)
    monkeypatch.setattr(
        "fedkg.audit.audit", lambda *given, **named: audit(*given, **named | {"settings": SHORT})
    )
    monkeypatch.setattr(sys, "argv", ["fedkg", "audit", "--data", str(town), "--runs=1", "--json"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 3
    assert "units depend on each other" in json.loads(capsys.readouterr().out)["faults"]


def labels_from_the_columns_settled_type(patch):
    """A column of yes and no reads as 1 and 0, unless some other series has a third word in it."""
    column = SalesTable.column
    patch.setattr(SalesTable, "column", lambda table, *given: column(replace(table, written={}), *given))


def quoted_cells_that_run_on_over_rows(patch):
    def as_csv_has_it(lines, at, separator, width):
        record, used = delimited.parse_record(lines[at:], separator)
        return delimited.fit(record, width), used

    patch.setattr(delimited, "_next_row", as_csv_has_it)
    patch.setattr(delimited, "_MAX_LINES", 1000)


@pytest.mark.parametrize(
    ("task", "fault"),
    [("sales", labels_from_the_columns_settled_type), ("poi", quoted_cells_that_run_on_over_rows)],
)
def test_the_audit_catches_cells_that_depend_on_another_units(monkeypatch, task, fault):
    fault(monkeypatch)
    assert cells.hostile_cells_spread(get_task(task))
