from dataclasses import replace

import numpy as np
import pytest
import torch

from fedkg import simulate
from fedkg.engine.planning import plan_job
from fedkg.errors import InputError
from fedkg.simulation import train_without_privacy
from fedkg.task.registry import get_task
from fedkg.task.stage import Total
from fedkg.tasks.sales.common import network
from fedkg.tasks.sales.common.seasonal_profile import NO_PRIOR
from fedkg.tasks.sales.common.series import Layout
from fedkg.tasks.sales.common.teacher import MEAN, SPREAD
from fedkg.tasks.sales.config import Settings
from fedkg.tasks.sales.data import tables as data
from fedkg.tasks.sales.personal import fitting as personal
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.calibration import Choices
from fedkg.tasks.sales.personal.metrics import wape
from fedkg.tasks.sales.personal.splits import Split


@pytest.fixture(scope="module")
def tables(shop):
    return [data.read(shop(seed, series=5, days=200)) for seed in (1, 2)]


@pytest.fixture(scope="module")
def job(tables, quick):
    return plan_job(get_task("sales"), tables, None, settings=quick)


@pytest.fixture(scope="module")
def learnt(job, tables):
    return train_without_privacy(job, tables)


def test_the_shared_track_gives_a_newcomer_what_it_has_not_seen(job, learnt, shop, hold_out):
    history, future = hold_out(shop(9, days=18), 14)
    fits = (personal.fit(data.read(history), job.context, state, None) for state in (None, learnt))
    alone, taught = (
        wape(future.sales.to_numpy(), fit.model.forecast(history, future).forecast) for fit in fits
    )
    assert taught < 0.6 * alone
    assert learnt[SPREAD] < 0.5


def run_on(job, total_of, state):
    for step in job.spec.steps:
        state = step.stage.apply_update(job.context, step, state, total_of(step, state))
    return state


def test_lost_steps_leave_an_earlier_jobs_state_as_it_was(job, learnt):
    start = job.task.initial_state(job.context, learnt)
    end = run_on(job, lambda *_: None, start)
    assert all(torch.equal(end[name], learnt[name]) for name in start)


def test_pure_noise_hardly_moves_the_state(job, learnt):
    generator, start = torch.Generator().manual_seed(0), job.task.initial_state(job.context, None)

    def noise(step, state):
        query = step.stage.query(job.context, state)
        size = getattr(query, "size", None) or sum(weight.numel() for weight in query.module.parameters())
        vector = 10 * torch.randn(size, generator=generator)
        # As if by bad luck: the profile's divisor, and the count of units, look like real ones.
        vector[-1] = 10
        return Total(vector, deviation=10, units=10, loss=0, clipped=0)

    end = run_on(job, noise, start)
    assert end[MEAN].norm() < 0.05 * learnt[MEAN].norm()
    assert end["teacher.output.weight"].abs().max() < 1e-3


def test_an_earlier_job_with_other_columns_is_refused(tables, learnt):
    other = plan_job(get_task("sales"), tables, None, settings={"known_ahead": []})
    with pytest.raises(InputError, match="other shared columns"):
        other.task.initial_state(other.context, learnt)


def test_a_window_to_learn_from_stops_short_of_the_validation_periods(job, tables):
    layout = Layout.shared(job.context.settings)
    split = Split.draw(tables[0], layout, seed=0)
    seen = split.windows(layout, NO_PRIOR)
    early = seen["origin"] < split.cutoff
    periods = seen["origin"][:, None] + np.arange(layout.horizon)
    assert (periods[early] >= split.cutoff).any()
    assert periods[early][seen["known"][early] > 0].max() < split.cutoff <= periods[~early].min()


def test_each_output_follows_its_own_mix_of_true_and_soft_labels(job, tables):
    layout = Layout.shared(job.context.settings)
    seen = Split.draw(tables[0], layout, seed=0).windows(layout, NO_PRIOR)
    seen |= {"actual": 1.3 * seen["baseline"], "soft": 0.8 * seen["baseline"]}
    factors = np.median(network.run(student.train(seen, seed=0, effort=0.5), seen), axis=(0, 1))
    assert factors[0] == pytest.approx(1.3, abs=0.05)
    assert factors[3] == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(("sales", "weight"), [(2.0, 0), (1.0, 1)])
def test_validation_turns_to_whichever_labels_were_right(sales, weight):
    ones = np.ones((50, 3))
    seen = {"baseline": ones, "soft": ones, "scale": ones[:, 0], "sales": sales * ones + [-0.1, 0, 0.1]}
    factors = ones[..., None] * [2, 1.75, 1.5, 1.25, 1, 1]
    assert Choices.mixed_on(factors, seen, young=False).soft_label_weight == pytest.approx(weight, abs=0.1)
    assert Choices.mixed_on(factors, seen, young=True).lean > 0.499


def test_a_spoilt_shared_track_is_not_promoted(job, learnt, shop):
    table = data.read(shop(3, series=1, days=70))
    good = personal.fit(table, job.context, learnt, None)
    assert personal.fit(table, job.context, learnt, good.model).promotable
    spoilt = {**learnt, MEAN: -3 * learnt[MEAN], "teacher.output.bias": torch.tensor([9.0])}
    assert not personal.fit(table, job.context, spoilt, good.model).promotable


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
def test_a_silo_with_next_to_nothing_still_gets_a_model(job, learnt, north, sales):
    table = data.read(north[0][: max(len(sales), 1)].assign(sales=sales or [1.0]))
    table = table.select(np.full(len(table), bool(sales)))
    said = personal.fit(table, job.context, learnt, None).model.forecast_tables(table, data.read(north[1]))
    assert np.isfinite([said.forecast, said.lower, said.upper]).all()


def test_data_of_another_frequency_than_the_jobs_is_refused(job, tables):
    with pytest.raises(InputError, match="for daily sales, but these are weekly"):
        personal.fit(replace(tables[0], frequency="weekly"), job.context, None, None)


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
        Settings.parse(values)
