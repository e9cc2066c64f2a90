"""Releases here get seeded noise of the real size, so that no test depends on the operating system's."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedkg
from fedkg.engine.plan import lay_out
from fedkg.engine.planning import plan_job
from fedkg.privacy import faults
from fedkg.privacy.clipping import read_total
from fedkg.task.earlier import Earlier
from fedkg.task.registry import get_task
from fedkg.task.stage import SparseGradient
from fedkg.task.tabular.common.additive import WEIGHTS, base_scores
from fedkg.task.tabular.common.objectives import expected
from fedkg.task.tabular.common.scales import COUNTS, EDGES, MOMENTS, NO_EDGE
from fedkg.task.tabular.data.declared import shared_rows
from fedkg.task.tabular.personal.metrics import auc
from fedkg.task.tabular.shared.additive_training import _term_scales
from fedkg.task.units import Unit
from populations import Bins, population_of

TASK = get_task("tabular")
NUMBERS = [{"name": name, "kind": "number", "low": -5, "high": 5} for name in ("x", "noise")]
OBJECTIVES = {
    "binary": {},
    "multiclass": {"classes": ["a", "b", "c", "never"]},
    "regression": {"target_range": [0, 1e6]},
}


def synthetic(objective, rows=2500, seed=0, rows_per_unit=1):
    """A frame, and the best possible predictions from its `x`."""
    rng = np.random.default_rng(seed)
    x, noise = rng.standard_normal((2, rows)).round(2)
    signal = 2 * np.sin(2 * x)[:, None]
    if objective == "regression":
        best = 5000 + 100 * signal
        label = best[:, 0] + 50 * rng.standard_normal(rows)
    else:
        best = expected(
            objective, signal if objective == "binary" else signal * [-1, 0, 1, 0] - [0, 0, 0, 50]
        )
        draw = (rng.random((rows, 1)) < best.cumsum(1)).argmax(1)
        label = np.array(list("abc"))[draw] if objective == "multiclass" else rng.random(rows) < best[:, 0]
    return pd.DataFrame(
        {"unit_id": np.arange(rows) // rows_per_unit, "label": label, "x": x, "noise": noise}
    ), best


def train(frame, seed=0, earlier=None, lost=(), **settings):
    table, rng = TASK.read(frame), np.random.default_rng(seed)
    job = plan_job(TASK, [table] * 4, None, settings={"shared": NUMBERS} | settings)
    population = job.population(job.units(table), secret=b"", on_fault=faults.stop)
    snapshot = job.start(earlier)
    for step in job.spec.steps:
        request = job.request(step, snapshot, 4)
        summed, deviation = (
            population.clipped_sum(step, request.model.state, request.query),
            request.params.total_deviation,
        )
        total = read_total(request.query, rng.normal(summed, deviation), step.stage.clip, deviation)
        state = step.stage.apply_update(
            job.context, step, snapshot.state, None if step.index in lost else total
        )
        snapshot = snapshot.followed_by(state)
    return job, table, snapshot.state


def error(model, frame, best):
    """Relative to that of a constant."""
    predicted = model.expected(table := TASK.read(frame), model.features(table))
    return np.linalg.norm(predicted - best) / np.linalg.norm(best - best.mean(0))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_small_silo_gets_calibrated_predictions_that_it_could_not_learn_alone(objective):
    frame, _ = synthetic(objective)
    job, _, state = train(frame, objective=objective, **OBJECTIVES[objective])
    small, test = TASK.read(frame[:80]), synthetic(objective, seed=1)
    joined, alone = (error(TASK.fit(small, job.context, each, None).model, *test) for each in (state, None))
    assert joined < 0.35 and joined < alone


def shared_auc(job, state, frame):
    declaration = TASK.declaration(job.context.settings)
    scores = TASK.shared_model(declaration).scores(state, 0, shared_rows(TASK.read(frame), declaration))
    return auc(scores[:, 0], frame["label"].to_numpy())


@pytest.mark.parametrize("case", ["twelve equal columns", "fifty rows a user", "no range", "lost steps"])
def test_training_stays_stable(case):
    many = case == "fifty rows a user"
    frame, _ = synthetic("binary", 25_000 if many else 2500, rows_per_unit=50 if many else 1)
    test, best = synthetic("binary", seed=1)
    copies = [f"x{number}" for number in range(11)]
    options = {
        "twelve equal columns": {"shared": NUMBERS + [NUMBERS[0] | {"name": name} for name in copies]},
        "no range": {"shared": [{"name": "x", "kind": "number"}]},
        "lost steps": {"lost": (1, 2, 9, 25)},
    }.get(case, {})
    frame, test = (each.assign(**dict.fromkeys(copies, each["x"])) for each in (frame, test))
    job, _, state = train(frame, **options)
    assert shared_auc(job, state, test) > auc(best[:, 0], test["label"].to_numpy()) - 0.03


def test_a_rare_label_is_learnt_and_a_silo_without_it_still_ranks():
    frame, test = (synthetic("binary", 6000, seed)[0] for seed in (0, 1))
    frame, test = (each.assign(label=(each["x"] > 2) & (each["noise"] > -0.5)) for each in (frame, test))
    job, _, state = train(frame)
    model = TASK.fit(TASK.read(frame[~frame["label"]][:200]), job.context, state, None).model
    assert frame["label"].mean() < 0.02
    assert auc(model.predict(test).prediction, test["label"].to_numpy()) > 0.97


def test_released_bins_and_scales_find_a_heavy_tail_in_a_far_wider_range():
    frame, _ = synthetic("binary", 5000)
    frame["x"] = np.exp(5 + frame["x"])
    _, _, state = train(frame, shared=[{"name": "x", "kind": "number"}], rounds=1, steps=18)
    edges = state[EDGES][0].numpy()
    assert np.bincount(edges[edges < NO_EDGE].searchsorted(frame["x"])).max() < 0.1 * len(frame)
    assert state[MOMENTS][:, 0].tolist() == pytest.approx([frame["x"].mean(), frame["x"].std()], rel=0.3)


def test_a_job_that_starts_from_another_keeps_its_bins_and_averages_its_weights():
    frame, _ = synthetic("binary", 600)
    job, _, first = train(frame)
    earlier = Earlier(context=job.context, state=first, units=600, deviations={})
    flipped = frame.assign(label=~frame["label"])
    _, _, second = train(flipped, seed=1, earlier=earlier)
    assert torch.equal(first[EDGES], second[EDGES]) and second[COUNTS].sum() == pytest.approx(1200, rel=0.1)
    before, after = (each[WEIGHTS][1:, 0].abs().double() @ first[COUNTS] for each in (first, second))
    assert after < 0.6 * before, "opposite labels should largely cancel"
    settings = job.context.settings
    assert TASK.cannot_continue(settings.model_copy(update={"rounds": 2}), settings) is None
    assert "other shared columns" in TASK.cannot_continue(
        settings.model_copy(update={"shared": ()}), settings
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_gradients_formula_agrees_with_autograd(objective):
    frame, _ = synthetic(objective, 300, rows_per_unit=3)
    job, table, state = train(frame, objective=objective, rounds=1, steps=2, **OBJECTIVES[objective])
    state = {**state, WEIGHTS: torch.randn(state[WEIGHTS].shape, generator=torch.Generator().manual_seed(0))}
    step, unit = job.spec.steps[-1], job.units(table)[0]
    inputs = step.stage.encode(step.stage.prepare(job.context, state), unit, None)
    weights, target = state[WEIGHTS].double().requires_grad_(), torch.tensor(inputs["target"][:3])
    scores = weights[inputs["terms"][:3]].sum(1) + torch.tensor(base_scores(step.stage.declaration, state))
    task = type("Own", (fedkg.TabularTask,), {"objective": objective})("own")
    task.loss(scores, target.long() if objective == "multiclass" else target).sum().backward()
    query = step.stage.query(job.context, state)
    summed = population_of(job.context, [unit]).clipped_sum(step, state, query, clipping=False)
    wanted = weights.grad.numpy() * _term_scales(state)[:, None]
    assert summed[: wanted.size] == pytest.approx(wanted.ravel()) and np.abs(wanted).max() > 0.01


@pytest.mark.promises
@pytest.mark.parametrize("fault", ["raises", "index", "infinite"])
def test_a_sparse_gradient_that_fails_for_one_unit_leaves_the_others_clipped_and_whole(fault):
    class Numbered(Bins):
        @staticmethod
        def encode(prepared, unit, rng):
            return {"number": np.array([int(unit.id)])}

    def gradient(batch):
        index, bad = batch["number"].repeat(1, 4), batch["number"] == 2
        if fault == "raises" and bad.any():
            raise ValueError
        values = torch.where(bad & (fault == "infinite"), torch.inf, 0.4).expand(-1, 4)
        return index + 9 * bad * (fault == "index"), values, torch.zeros(len(batch))

    [step] = lay_out([Numbered(name="sparse", rounds=1, steps=1, weight=1)])
    population = population_of(None, [Unit(str(number), {}) for number in range(5)])
    summed = population.clipped_sum(step, {}, SparseGradient(5, gradient, max_loss=1))
    assert summed[:5] == pytest.approx([1, 1, 0, 1, 1], abs=1e-6) and summed.max() <= 1


def test_a_spoilt_shared_model_costs_little_and_a_worse_model_is_not_promoted():
    frame, _ = synthetic("binary", 1200)
    job, table, state = train(frame)
    good, alone = (TASK.fit(table, job.context, each, None) for each in (state, None))
    spoilt = TASK.fit(table, job.context, {**state, WEIGHTS: -300 * state[WEIGHTS]}, None)
    assert spoilt.scores["personal"] > alone.scores["personal"] - 0.01 > spoilt.scores["shared"]
    assert TASK.fit(table, job.context, state, good.model).promotable
    # With no types, the numbers are read as labels.
    blind = replace(table, options=fedkg.ReadOptions())
    assert not TASK.fit(blind, job.context, None, good.model).promotable


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_silo_with_hardly_any_rows_gets_a_model(objective, rows, tmp_path):
    frame, _ = synthetic(objective, 100)
    job, table, state = train(frame, objective=objective, rounds=1, steps=2, **OBJECTIVES[objective])
    for shared in state, None:
        fit = TASK.fit(table.select(np.arange(rows)), job.context, shared, None)
        fit.carded(task="tabular", method="private", guarantee=None).save(tmp_path / "model")
        model = fedkg.load(tmp_path / "model")
        assert np.isfinite(model.expected(table, model.features(table))).all()
        assert len(model.predict(frame[:0]).prediction) == 0
