"""Every stage of every task, on its own synthetic example, against the slow and obvious computation."""

import copy
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch

from fedkg.folder import public_file, silo_files
from fedkg.privacy.batching import Encoded, PaddedBatch
from fedkg.privacy.clipping import read_total, sum_of_units, vector_size, whole_clip
from fedkg.privacy.population import Population
from fedkg.simulation import plan_job
from fedkg.tasks import Task, task_names
from fedkg.track import Statistic

pytestmark = pytest.mark.promises

UNITS = 40
STAGES = [
    (name, stage.name)
    for name in task_names()
    for stage in Task(name).spec.stages(Task(name).spec.Settings())
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By task: its job, some units, and each stage's last step with the state before it."""

    @cache
    def train(name):
        task, folder = Task(name), tmp_path_factory.mktemp(name)
        settings = task.example.write_example(folder) | {"rounds": 2, "steps": 2}
        tables = [task.data.read(path) for path in silo_files(folder).values()]
        job = plan_job(task, tables, public_file(task, folder), settings=settings)
        # From every silo, so that their sizes differ.
        units = [
            u for table in tables for u in islice(task.data.units(table, job.context), UNITS // len(tables))
        ]
        population, state, last = Population(job.track, units, seed=0), job.track.start(), {}
        for step in job.spec.steps:
            last[step.stage.name], query = (step, state), job.track.query(step, state)
            summed = sum_of_units(query, population.batches(step, state), step.stage.clip)
            state = job.track.absorb(step, state, read_total(query, summed, step.stage.clip, deviation=0.01))
        return job, units, last

    return train


@pytest.fixture(params=STAGES, ids="-".join)
def case(request, trained, caplog):
    job, units, last = trained(request.param[0])
    yield job, units, *last[request.param[1]]
    assert not caplog.get_records("call"), "a unit counted as zero"


def batches(job, units, step, state):
    return Population(job.track, units, seed=0).batches(step, state)


def unnoised(job, units, step, state, clip=None):
    return sum_of_units(
        job.track.query(step, state), batches(job, units, step, state), clip or step.stage.clip
    )


def plain_vector(query, batch):
    """One unit, with no Opacus, no padding and no clipping."""
    if isinstance(query, Statistic):
        return np.bincount(batch["index"][0].numpy(), batch["value"][0].numpy(), query.size)
    module = copy.deepcopy(query.module)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(query.loss(module, batch).sum(), parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).double().numpy()


def test_the_clipped_sum_equals_a_loop_over_single_units(case):
    job, units, step, state = case
    query = job.track.query(step, state)
    vectors = np.array([plain_vector(query, b) for unit in units for b in batches(job, [unit], step, state)])
    norms = np.linalg.norm(vectors, axis=1)
    assert len(vectors) > UNITS / 2 and norms.max() > 0
    # The second clips about half of the units, whatever the stage's own clip does.
    for clip in step.stage.clip, float(np.median(norms[norms > 0])):
        clipped = vectors * (clip / np.maximum(norms, clip))[:, None]
        # Also as many units as some padded axis is long, where a wrong broadcast would go unnoticed.
        axes = {
            length for b in batches(job, units, step, state) for t in b.tensors.values() for length in t.shape
        }
        for count in {len(vectors), *sorted(n for n in axes if 1 < n < len(vectors))[-3:]}:
            present = [unit for unit in units if any(True for _ in batches(job, [unit], step, state))][:count]
            fast = unnoised(job, present, step, state, clip)[: vectors.shape[1]]
            assert np.linalg.norm(fast - clipped[:count].sum(0)) < 1e-3 * clip


def test_one_more_unit_moves_the_sum_by_its_own_vector_and_at_most_the_clip(case):
    job, units, step, state = case
    everyone, bound = unnoised(job, units, step, state), whole_clip(step.stage.clip)
    assert len(everyone) == vector_size(job.track.query(step, state))
    for left_out in 0, UNITS // 2, UNITS - 1:
        others = units[:left_out] + units[left_out + 1 :]
        moved = everyone - unnoised(job, others, step, state)
        assert np.linalg.norm(moved) <= bound * (1 + 1e-4)
        assert np.linalg.norm(moved - unnoised(job, [units[left_out]], step, state)) < 1e-3 * bound


def test_a_silo_without_units_sums_to_zero_and_a_lost_step_keeps_the_shapes(case):
    job, _, step, state = case
    assert not unnoised(job, [], step, state).any()
    before, after = (
        job.start().for_silos,
        job.start().followed_by(job.track.absorb(step, state, None)).for_silos,
    )
    assert {n: p.layout for n, p in after.parts.items()} == {n: p.layout for n, p in before.parts.items()}


def test_a_units_draws_depend_on_its_key_and_the_step_alone():
    def draws(keys, step):
        batch = PaddedBatch.of([Encoded(key, {"x": np.zeros(1)}) for key in keys]).at(step)
        return torch.cat([batch.uniform(300), batch.uniform(700)], 1)

    assert torch.equal(draws([5, 6, 7], 3)[1], draws([6], 3)[0])
    together = torch.cat([draws([5, 6], 3), draws([6], 4)])
    assert together.min() >= 0 and together.max() < 1 and together.unique().numel() > 2990
    assert np.abs(np.corrcoef(together) - np.eye(3)).max() < 0.12
