"""A unit's vector is a pure function of its rows, its key, the job and the state."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pytest
import torch

from fedkg.engine import device_check
from fedkg.engine.independence import Trial
from fedkg.engine.plan import lay_out
from fedkg.engine.planning import plan_job
from fedkg.errors import FedkgError, RefusedError
from fedkg.privacy import batching, faults
from fedkg.privacy.immutable import frozen
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task, usable_tasks
from fedkg.task.stage import Gradient, Statistic
from fedkg.task.units import Unit
from fedkg.tasks.poi.common import state_keys
from fedkg.tasks.poi.common.scorer import SHARED
from fedkg.tasks.poi.shared.scorer_stages import RECOMMENDER
from populations import Bins, population_of

pytestmark = pytest.mark.promises

STAGES = [(task.name, stage) for task in usable_tasks() for stage in task.stages(task.settings_class())]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """By task: its job for each number of groups, and its largest silo's units."""

    @cache
    def make(name):
        task, folder = get_task(name), tmp_path_factory.mktemp(name)
        settings = task.write_demo_data(folder)
        tables = [task.read(path) for path in silo_files(folder).values()]
        jobs = {
            n: plan_job(task, tables, public_file(task, folder), settings=settings, groups=n) for n in (1, 2)
        }
        return jobs, max(map(jobs[1].units, tables), key=len)

    return make


@pytest.mark.parametrize(("name", "stage"), STAGES, ids=lambda each: getattr(each, "name", each))
def test_under_a_hostile_coordinator_a_unit_moves_only_its_own_vector_and_at_most_the_clip(
    example, name, stage
):
    (jobs, units), rng, effects = example(name), np.random.default_rng(0), []
    for case in range(10):
        job = jobs[1 + case % 2]
        stage = next(step.stage for step in job.spec.steps if step.stage.name == stage.name)
        some = units.take(rng.permutation(len(units))[: rng.integers(2, 12)].tolist())
        effects.append(Trial.draw(job, stage, job.start().for_silos.state, rng).effect(some, [1]))
    assert max(effect.coupling for effect in effects) == 0
    assert 0.1 < max(effect.move for effect in effects) <= 1


def test_weights_that_amplify_rounding_find_none_that_depends_on_other_units(example):
    """Hidden units that are all alike, and a basis that subtracts their gradients from each other."""
    (jobs, units), weights = example("poi"), torch.full([SHARED.size], 0.3)
    honest, step = jobs[1].start().for_silos.state, jobs[1].spec.steps[-1]
    basis = torch.zeros_like(honest[RECOMMENDER.basis])
    outputs = SHARED.layers(torch.arange(SHARED.size))[2][0]
    # Far beyond the state's bounds, so that this holds without them.
    basis[outputs[0], : len(outputs) - 1] = 2.0**40
    basis[outputs[1:], torch.arange(len(outputs) - 1)] = -(2.0**40)
    state = {
        **honest,
        state_keys.WEIGHTS: weights,
        RECOMMENDER.basis: basis,
        state_keys.UNITS: torch.tensor(10_000.0),
    }
    trial = Trial(job=jobs[1], steps=[(step, state)], secret=b"", cache_bytes=[0, 1 << 30], threads=[4, 1])
    effect = trial.effect(units, [1])
    assert effect.coupling == 0 and 0 < effect.move <= 1


@dataclass(frozen=True)
class Table:
    values: np.ndarray

    @cached_property
    def doubled(self):
        return 2 * self.values


def test_what_a_stage_prepared_is_complete_and_cannot_be_changed():
    table = Table(np.ones(3))
    prepared = frozen({"tables": [table]})
    assert "doubled" in vars(prepared["tables"][0]) and table.values.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        prepared["tables"][0].doubled[0] = 0
    with pytest.raises(TypeError):
        prepared["cache"] = 1


class Lenient(Table):
    pass


class Keeping(Bins):
    def encode(self, prepared, unit, rng):
        return None


@pytest.mark.parametrize("holder", [set(), object(), torch.zeros(1), Lenient(np.ones(1)), lambda: None])
def test_a_stage_that_could_hold_something_between_units_is_refused_before_any_unit(holder):
    class Holding(Bins):
        def prepare(self, context, state):
            return (1, {"inside": holder})

    for kind in Holding, Keeping:
        [step] = lay_out([kind(name="count", rounds=1, steps=1, weight=1)])
        with pytest.raises(RefusedError):
            population_of(None, []).prepare(step, {})


def test_dropping_a_unit_in_mid_stage_keeps_the_stages_first_state_for_the_others():
    class Scaled(Bins):
        def prepare(self, context, state):
            return state["scale"]

        @staticmethod
        def encode(scale, unit, rng):
            return {"index": np.array([int(unit.id)]), "value": np.array([scale])}

    first, second = lay_out([Scaled(name="count", rounds=1, steps=2, weight=1)])
    population = population_of(None, [Unit("0", {}), Unit("1", {})])
    population.clipped_sum(first, {"scale": 0.5}, Statistic(2))
    population.drop({"0"})
    assert population.clipped_sum(second, {"scale": 0.25}, Statistic(2))[:2].tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("error", "on_fault", "raised"),
    [(MemoryError, faults.count_as_zero, MemoryError), (KeyError, faults.stop, FedkgError)],
)
def test_want_of_memory_never_zeroes_a_unit_and_simulate_reports_every_fault(error, on_fault, raised):
    class Failing(Bins):
        @staticmethod
        def encode(prepared, unit, rng):
            raise error

    [step] = lay_out([Failing(name="count", rounds=1, steps=1, weight=1)])
    with pytest.raises(raised):
        population_of(None, [Unit("0", {})], on_fault=on_fault).clipped_sum(step, {}, Statistic(1))


def test_a_gpu_is_used_only_once_it_has_passed_its_check(monkeypatch, caplog):
    """The CPU under another name stands in for a GPU."""
    gpu, check = torch.device("cpu", 0), device_check.checked_device.__wrapped__
    monkeypatch.setattr(device_check, "available_gpu", lambda: gpu)
    monkeypatch.setattr(device_check, "_TRIAL_SIZES", (8, 8))
    assert check(get_task("sales")) == gpu != device_check.CPU

    def to_a_device_that_rounds_by_the_other_rows(batch, device):
        error = 1 + 1e-6 * len(batch.used)
        return replace(
            batch, tensors={n: t * error if t.is_floating_point() else t for n, t in batch.tensors.items()}
        )

    monkeypatch.setattr(batching.UnitBatch, "to", to_a_device_that_rounds_by_the_other_rows)
    assert check(get_task("sales")) == device_check.CPU
    assert "depends on the other units" in caplog.text


@pytest.mark.parametrize(
    ("query", "bad"),
    [
        (Statistic(4), {"index": np.array([1, 2]), "value": np.ones(1)}),
        (Statistic(4), {"index": np.array([]), "value": np.array([])}),
        (Statistic(4), {"index": np.array([1])}),
        (Statistic(4), KeyError("DefaultCPUAllocator")),
        (
            Gradient(torch.nn.Linear(1, 1), lambda net, batch: net(batch["x"])[:, 0], 1),
            {"x": np.array([None])},
        ),
    ],
)
def test_a_unit_whose_inputs_cannot_join_the_others_counts_as_zero(query, bad):
    class Careless(Bins):
        @staticmethod
        def encode(prepared, unit, rng):
            if unit.id == "good":
                return {"index": np.array([0]), "value": np.ones(1), "x": np.ones(1, np.float32)}
            if isinstance(bad, Exception):
                raise bad
            return bad

    [step] = lay_out([Careless(name="count", rounds=1, steps=1, weight=1)])
    alone, beside = (
        population_of(None, [Unit(each, {}) for each in ids]).clipped_sum(step, {}, query)
        for ids in (["good"], ["bad", "good"])
    )
    assert alone.any() and np.array_equal(alone, beside)
