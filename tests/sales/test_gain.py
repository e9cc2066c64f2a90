"""The periods that measure the gain from joining reach neither model, nor the shared track."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedkg.engine.planning import plan_job
from fedkg.simulation import train_without_privacy
from fedkg.task.registry import get_task
from fedkg.task.trial import Joined
from fedkg.task.units import Unit
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.config import SalesSettings
from fedkg.tasks.sales.personal.fitting import trial_alone
from fedkg.tasks.sales.shared.sampling import sample_series

TASK = get_task("sales")


def test_the_scored_sales_change_neither_the_shared_state_nor_either_model(shop, quick):
    rows = shop(0, series=4, days=80).drop(columns="customers")
    latest = rows.date > rows.date.max() - pd.Timedelta(days=10)
    factors = np.where(latest, np.random.default_rng(0).uniform(0.5, 3, len(rows)), 1)
    states, forecasts = [], []
    for table in map(TASK.read, (rows, rows.assign(sales=rows.sales * factors))):
        job = plan_job(TASK, [table], None, settings=quick)
        states.append(train_without_privacy(job, [table]))
        model = TASK.fit(table, job.context, states[-1], None).model
        trials = model.trial, trial_alone(table, job.context)[0]
        forecasts.append(
            [
                replace(model, forecaster=each).forecast(rows[~latest], rows[latest]).forecast
                for each in trials
            ]
        )
    assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])
    np.testing.assert_allclose(*forecasts, rtol=1e-3)
    [outcomes] = TASK.trial(table, Joined(job.context, states[-1], model)).parts
    assert set(outcomes.truth) == set((rows.sales * factors)[latest])


def test_the_lone_model_is_the_trial_of_an_ordinary_fit_alone(sales_run):
    table, context = sales_run.tables["north"], sales_run.context
    alone = TASK.fit(table, context, None, None).model
    [outcomes] = TASK.trial(table, Joined(context, sales_run.state, alone)).parts
    np.testing.assert_array_equal(outcomes.joined, outcomes.alone)


def test_a_silo_with_a_few_days_has_too_little_data(sales_run, shop):
    table = TASK.read(shop(0, days=5))
    model = TASK.fit(table, sales_run.context, sales_run.state, None).model
    assert not TASK.trial(table, Joined(sales_run.context, sales_run.state, model)).parts


@pytest.mark.parametrize(("weeks", "read"), [(5, 5), (26, 23), (52, 52), (54, 52), (104, 100)])
def test_the_shared_track_leaves_out_the_last_month_but_never_cuts_into_the_only_year(weeks, read):
    unit = Unit("a", {"series": np.zeros(weeks), "day": 7 * np.arange(weeks), "sales": np.ones(weeks)})
    schema = FeatureSchema.shared(SalesSettings(frequency="weekly"))
    [panel] = sample_series(schema, unit, np.random.default_rng(0))
    assert np.isfinite(panel.sales).sum() == read
