"""Every stage of every task, on its own synthetic example, against the slow and obvious computation."""

import copy
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedkg.engine.planning import plan_job
from fedkg.privacy import faults, gradients
from fedkg.privacy.batching import Encoded, UnitBatch
from fedkg.privacy.clipping import read_total, vector_size, whole_clip
from fedkg.task.data_folder import public_file, silo_files
from fedkg.task.registry import get_task, usable_tasks
from fedkg.task.stage import SparseGradient, Statistic
from populations import population_of

pytestmark = pytest.mark.promises

UNITS = 40
STAGES = [(task.name, stage.name) for task in usable_tasks() for stage in task.stages(task.settings_class())]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By task: its job, some units, and each stage's last step with the state before it."""

    @cache
    def train(name):
        task, folder = get_task(name), tmp_path_factory.mktemp(name)
        settings = task.write_demo_data(folder) | (
            {"rounds": 2, "steps": 2} if "rounds" in task.settings_class.model_fields else {}
        )
        tables = [task.read(path) for path in silo_files(folder).values()]
        job = plan_job(task, tables, public_file(task, folder), settings=settings)
        # From every silo, so that their sizes differ.
        units = [u for table in tables for u in islice(task.units(table, job.context), UNITS // len(tables))]
        population, state, last = (
            population_of(job.context, units),
            job.task.initial_state(job.context, None),
            {},
        )
        for step in job.spec.steps:
            last[step.stage.name], query = (step, state), step.stage.query(job.context, state)
            summed = population.clipped_sum(step, state, query)
            state = step.stage.apply_update(
                job.context, step, state, read_total(query, summed, step.stage.clip, deviation=0.01)
            )
        return job, units, last

    return train


@pytest.fixture(params=STAGES, ids="-".join)
def case(request, trained, caplog):
    job, units, last = trained(request.param[0])
    yield job, units, *last[request.param[1]]
    assert not caplog.get_records("call"), "a unit counted as zero"


def batches(job, units, step, state):
    return population_of(job.context, units).batches(step, state)


def unnoised(job, units, step, state, clip=None):
    step = replace(step, stage=replace(step.stage, clip=clip or step.stage.clip))
    return population_of(job.context, units).clipped_sum(step, state, step.stage.query(job.context, state))


def plain_vector(query, batch):
    """One unit, with no Opacus and no clipping."""
    [row] = batch.used
    if isinstance(query, Statistic):
        return np.bincount(batch["index"][row].numpy(), batch["value"][row].numpy(), query.size)
    if isinstance(query, SparseGradient):
        index, values, _ = query.gradient(batch)
        return np.bincount(index[row].numpy(), values[row].numpy(), query.size)
    module = copy.deepcopy(query.module)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(query.loss(module, batch)[row], parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).double().numpy()


def test_the_clipped_sum_equals_a_loop_over_single_units(case, monkeypatch):
    job, units, step, state = case
    query = step.stage.query(job.context, state)
    singles = [(unit, batch) for unit in units for batch in batches(job, [unit], step, state)]
    vectors = np.array([plain_vector(query, batch) for _, batch in singles])
    norms = np.linalg.norm(vectors, axis=1)
    assert len(vectors) > UNITS / 2 and norms.max() > 0
    # The second clips about half of the units, whatever the stage's own clip does.
    for clip in step.stage.clip, float(np.median(norms[norms > 0])):
        clipped = vectors * (clip / np.maximum(norms, clip))[:, None]
        fast = unnoised(job, units, step, state, clip)[: vectors.shape[1]]
        assert np.linalg.norm(fast - clipped.sum(0)) < 1e-3 * clip
    # Also batches of as many rows as some axis is long, where a wrong broadcast would go unnoticed.
    unit, batch = singles[0]
    for count in {length for tensor in batch.tensors.values() for length in tensor.shape if 0 < length < 100}:
        monkeypatch.setattr(Encoded, "batch_size", count)
        fast = unnoised(job, [unit], step, state, clip)[: vectors.shape[1]]
        assert np.linalg.norm(fast - clipped[0]) < 1e-4 * clip


def test_one_more_unit_moves_the_sum_by_its_own_vector_and_at_most_the_clip(case):
    job, units, step, state = case
    everyone, bound = unnoised(job, units, step, state), whole_clip(step.stage.clip)
    assert len(everyone) == vector_size(step.stage.query(job.context, state))
    for left_out in 0, UNITS // 2, UNITS - 1:
        others = units[:left_out] + units[left_out + 1 :]
        moved = everyone - unnoised(job, others, step, state)
        assert np.linalg.norm(moved) <= bound
        assert np.array_equal(moved, unnoised(job, [units[left_out]], step, state))


def test_the_clip_holds_under_weights_that_a_coordinator_made_to_overflow_or_amplify_rounding(case):
    job, units, step, state = case
    rng, bound = torch.Generator().manual_seed(0), whole_clip(step.stage.clip)
    for scale in 1e2, 1e4, 1e12, 1e37:
        crafted = {n: scale * torch.randn(t.shape, generator=rng) for n, t in state.items()}
        # The units are encoded under the honest state, as when the weights change within a stage.
        query = step.stage.query(job.context, crafted)
        sums = [
            population_of(job.context, units[:count], on_fault=lambda _: None).clipped_sum(step, state, query)
            for count in range(12)
        ]
        assert np.linalg.norm(np.diff(sums, axis=0), axis=1).max() <= bound


class OneDevice(TorchDispatchMode):
    """Torch's meta device lets some operations mix devices, which a GPU would refuse."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.dim()]
        assert len({tensor.device for tensor in tensors}) <= 1, operation
        return operation(*args, **kwargs or {})


def test_a_loss_leaves_no_tensor_behind_on_the_cpu(case):
    job, units, step, state = case
    query = step.stage.query(job.context, state)
    if isinstance(query, Statistic | SparseGradient):
        pytest.skip("sparse vectors are summed on the CPU")
    batch = next(batches(job, units, step, state))
    with OneDevice():
        [(vectors, losses, _)] = gradients.unit_gradients(query, [batch], torch.device("meta"), faults.stop)
    assert vectors.dense.is_meta and losses.is_meta and len(vectors) == len(batch.used)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(case):
    job, units, step, state = case
    population = population_of(job.context, units, device=torch.device("cuda"))
    on_gpu = population.clipped_sum(step, state, step.stage.query(job.context, state))
    assert np.linalg.norm(on_gpu - unnoised(*case)) < 1e-3 * case[2].stage.clip


def test_a_silo_without_units_sums_to_zero_and_a_lost_step_keeps_the_shapes(case):
    job, _, step, state = case
    assert not unnoised(job, [], step, state).any()
    before, after = (
        job.start().for_silos,
        job.start().followed_by(step.stage.apply_update(job.context, step, state, None)).for_silos,
    )
    assert {n: p.layout for n, p in after.parts.items()} == {n: p.layout for n, p in before.parts.items()}


def test_a_units_draws_depend_on_its_key_and_the_step_alone():
    def draws(keys, step):
        batch = UnitBatch.of([Encoded(key, {"x": np.zeros(1)}) for key in keys]).at(step)
        return torch.cat([batch.uniform(300), batch.uniform(700)], 1)[: len(keys)]

    assert torch.equal(draws([5, 6, 7], 3)[1], draws([6], 3)[0])
    together = torch.cat([draws([5, 6], 3), draws([6], 4)])
    assert together.min() >= 0 and together.max() < 1 and together.unique().numel() > 2990
    assert np.abs(np.corrcoef(together) - np.eye(3)).max() < 0.12
