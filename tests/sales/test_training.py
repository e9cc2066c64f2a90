from dataclasses import replace

import numpy as np
import pytest
import torch

from fedkg import simulate
from fedkg.engine.plan import lay_out
from fedkg.engine.planning import plan_job
from fedkg.errors import InputError
from fedkg.simulation import train_without_privacy
from fedkg.task.registry import get_task
from fedkg.task.stage import Total
from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.config import PRIOR_MEAN, PRIOR_STD_FACTOR, SalesSettings
from fedkg.tasks.sales.data.tables import read
from fedkg.tasks.sales.personal import fitting, student
from fedkg.tasks.sales.personal.calibration import Calibration
from fedkg.tasks.sales.personal.features import Features
from fedkg.tasks.sales.personal.metrics import wape
from fedkg.tasks.sales.personal.panels import PanelLoader
from fedkg.tasks.sales.personal.splits import ValidationSplit, target_periods


@pytest.fixture(scope="module")
def tables(shop):
    return [read(shop(seed, series=5, days=200)) for seed in (1, 2)]


@pytest.fixture(scope="module")
def job(tables, quick):
    return plan_job(get_task("sales"), tables, None, settings=quick)


@pytest.fixture(scope="module")
def shared_state(job, tables):
    return train_without_privacy(job, tables)


def test_the_shared_track_gives_a_newcomer_what_it_has_not_seen(job, shared_state, shop, hold_out):
    history, future = hold_out(shop(9, days=18), 14)
    fits = (fitting.fit(read(history), job.context, state, None) for state in (None, shared_state))
    alone, federated = (
        wape(future.sales.to_numpy(), fit.model.forecast(history, future).forecast) for fit in fits
    )
    assert federated < 0.6 * alone
    assert shared_state[PRIOR_STD_FACTOR] < 0.5


def run_on(job, total_of, state):
    for step in job.spec.steps:
        state = step.stage.apply_update(job.context, step, state, total_of(step, state))
    return state


def test_lost_steps_leave_an_earlier_jobs_state_as_it_was(job, shared_state):
    start = job.task.initial_state(job.context, job.as_earlier(shared_state, []))
    end = run_on(job, lambda *_: None, start)
    assert all(torch.equal(end[name], shared_state[name]) for name in start)


def test_pure_noise_hardly_moves_the_state(job, shared_state):
    generator, start = torch.Generator().manual_seed(0), job.task.initial_state(job.context, None)

    def noise(step, state):
        query = step.stage.query(job.context, state)
        size = getattr(query, "size", None) or sum(weight.numel() for weight in query.module.parameters())
        vector = 10 * torch.randn(size, generator=generator)
        # As if by bad luck: the profile's divisor, and the count of units, look like real ones.
        vector[-1] = 10
        return Total(vector, deviation=10, units=10, loss=0, clipped=0)

    end = run_on(job, noise, start)
    assert end[PRIOR_MEAN].norm() < 0.05 * shared_state[PRIOR_MEAN].norm()
    assert end["teacher.output.weight"].abs().max() < 1e-3


def test_a_job_continues_only_one_with_the_same_inputs(job):
    settings = job.context.settings
    assert job.task.cannot_continue(settings.model_copy(update={"rounds": 9, "horizon": 3}), settings) is None
    for change in {"known_ahead": ()}, {"frequency": "weekly"}, {"shared": settings.shared[1:]}:
        assert "other shared columns" in job.task.cannot_continue(
            settings.model_copy(update=change), settings
        )


def split_and_windows(table, schema):
    split, features = ValidationSplit.sample(table, schema, seed=0), Features(schema)
    return split, split.windows(PanelLoader(table, features.columns), features.windows)


def test_a_training_window_stops_short_of_the_validation_periods(job, tables):
    schema = FeatureSchema.shared(job.context.settings)
    split, windows = split_and_windows(tables[0], schema)
    training, chosen_on = split.training(windows), split.untested(windows)
    assert (target_periods(training) >= split.cutoff).any()
    assert target_periods(training)[training["mask"] > 0].max() == split.cutoff - 1
    assert split.cutoff <= target_periods(chosen_on)[chosen_on["mask"] > 0].max() == split.tested.start - 1
    assert target_periods(windows)[windows["mask"] > 0].max() == split.tested[-1]


def test_each_head_follows_its_own_blend_of_true_and_soft_labels(job, tables):
    schema = FeatureSchema.shared(job.context.settings)
    windows = split_and_windows(tables[0], schema)[1]
    windows |= {"target": 1.3 * windows["baseline"], "soft_label": 0.8 * windows["baseline"]}
    factors = np.median(
        network.forward_numpy(student.train(windows, seed=0, step_factor=0.5), windows), axis=(0, 1)
    )
    assert factors[0] == pytest.approx(1.3, abs=0.05)
    assert factors[3] == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(("sales", "weight"), [(2.0, 0), (1.0, 1)])
def test_validation_turns_to_whichever_labels_were_right(sales, weight):
    ones = np.ones((50, 3))
    windows = {
        "baseline": ones,
        "soft_label": ones,
        "scale": ones[:, 0],
        "sales": sales * ones + [-0.1, 0, 0.1],
    }
    factors = ones[..., None] * [2, 1.75, 1.5, 1.25, 1, 1]
    assert Calibration.fit_shares(factors, windows, short_history=False).soft_label_weight == pytest.approx(
        weight, abs=0.1
    )
    assert sum(Calibration.fit_shares(factors, windows, short_history=True).shares) < 0.501


def test_a_corrupted_shared_track_is_not_promoted(job, shared_state, shop):
    table = read(shop(3, series=1, days=70))
    good = fitting.fit(table, job.context, shared_state, None)
    assert fitting.fit(table, job.context, shared_state, good.model).promotable
    corrupted = {
        **shared_state,
        PRIOR_MEAN: -3 * shared_state[PRIOR_MEAN],
        "teacher.output.bias": torch.tensor([9.0]),
    }
    assert not fitting.fit(table, job.context, corrupted, good.model).promotable


@pytest.mark.parametrize("method", ["alone", "pooled", "fedavg", "published"])
def test_every_method_beats_seasonal_naive_with_the_columns_that_it_may_read(method, shop, quick):
    silos = {"a": shop(1, series=1, days=80), "b": shop(2, series=1, days=80).drop(columns="event")}
    fit = simulate("sales", silos, method=method, settings=quick).fits["a"]
    assert fit.scores["personal"] < 0.6 * fit.scores["seasonal naive"]
    assert ("event" in fit.model.kinds) == (method != "fedavg")
    assert ("shared" in fit.scores) == (method in ("pooled", "published"))


@pytest.mark.parametrize(
    "sales", [[], [5.0], [5.0, 6.0], [np.nan] * 9, [0.0] * 30, [-1.0] * 30, [1e300, 1e-300] * 9]
)
def test_a_silo_with_next_to_nothing_still_gets_a_model(job, shared_state, north, sales):
    table = read(north[0][: max(len(sales), 1)].assign(sales=sales or [1.0]))
    table = table.select(np.full(len(table), bool(sales)))
    result = fitting.fit(table, job.context, shared_state, None).model.forecast_tables(table, read(north[1]))
    assert np.isfinite([result.forecast, result.lower, result.upper]).all()


def test_data_of_another_frequency_than_the_jobs_is_refused(job, tables):
    with pytest.raises(InputError, match="for daily sales, but these are weekly"):
        fitting.fit(replace(tables[0], frequency="weekly"), job.context, None, None)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"horizon": 0}, "horizon"),
        ({"rounds": 10**6}, "rounds"),
        ({"known_ahead": ["Sales"]}, "sales is what is forecast"),
        ({"shared": [{"name": "a", "kind": "number", "low": 1, "high": 1}]}, "low below high"),
        ({"shared": [{"name": name, "kind": "text"} for name in ("a", "A")]}, "declared twice"),
        ({"shared": [{"name": f"c{i}", "kind": "text", "buckets": 64} for i in range(9)]}, "more than 512"),
    ],
)
def test_bad_settings_are_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        SalesSettings.parse(values)


@pytest.mark.parametrize("category", [None, "aisle"])
@pytest.mark.parametrize("frequency", ["daily", "weekly", "monthly"])
def test_a_default_plan_spends_its_whole_budget(frequency, category):
    task, shared = get_task("sales"), [{"name": "aisle", "kind": "text"}]
    settings = SalesSettings.parse({"frequency": frequency, "shared": shared, "category": category})
    assert sum(step.share for step in lay_out(task.stages(settings))) == pytest.approx(1)
