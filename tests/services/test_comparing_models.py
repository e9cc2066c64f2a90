"""A new model is compared with the one in use on rows that neither was trained on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from federations import write_town
from fedkg.task.context import Context
from fedkg.task.registry import get_task
from fedkg.tasks.poi.personal.model import PlaceModel


def fit(name, table, public=None, previous=None, **settings):
    task = get_task(name)
    context = Context(settings=task.settings_class(**settings), public=public, seed=0)
    found = task.fit(table, context, None, previous)
    newest = task.describe(table)["last"]
    return found.carded(task=name, method="alone", guarantee=None, newest_row=newest), found.comparison


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    task, data = get_task("poi"), write_town(tmp_path_factory.mktemp("town"), ["a"], users=40, visits=60)
    return task.read(data / "silos/a.csv"), task.open_public(task.pack_public(data / "catalog.csv"))


def test_a_next_place_model_gains_nothing_from_check_ins_that_it_has_seen(town, monkeypatch):
    table, catalog = town
    cut = np.quantile(table.time, 0.92)
    old, _ = fit("poi", table.select(table.time <= cut), catalog, stgan=False)
    ranks_of = PlaceModel.ranks

    def by_heart(model, table, rows, *filters):
        """The old model ranks first whatever was in its file, and is otherwise the new one."""
        if model is not old:
            by_heart.new = model
        return np.where(
            (model is old) & (table.time[rows] <= cut), 1, ranks_of(by_heart.new, table, rows, *filters)
        )

    monkeypatch.setattr(PlaceModel, "ranks", by_heart)
    comparison = fit("poi", table, catalog, old, stgan=False)[1]
    assert comparison.new == comparison.previous < 1


def test_on_unchanged_check_ins_a_model_ties_with_itself_and_beats_a_spoilt_one(town):
    table, catalog = town
    model, _ = fit("poi", table, catalog, stgan=False, pkd=False)
    same = fit("poi", table, catalog, model, stgan=False, pkd=False)[1]
    assert same.new == same.previous and not same.is_worse
    spoilt = replace(model, ranker=replace(model.ranker, blend=-50 * model.ranker.blend))
    better = fit("poi", table, catalog, spoilt, stgan=False, pkd=False)[1]
    assert better.new > better.previous + better.margin


def test_sales_models_are_compared_after_the_dates_that_either_was_trained_on():
    rng, read = np.random.default_rng(0), get_task("sales").read
    dates = pd.date_range("2024-01-01", periods=200)
    rows = pd.DataFrame({"series_id": "s", "date": dates, "sales": rng.poisson(100, 200), "promo": 1.0})
    recent = read(rows[-50:])
    old, _ = fit("sales", recent, horizon=3)
    # With older rows added, validation starts among the old model's training rows. Those are wild.
    rows.loc[160:175, "sales"] = rng.integers(5000, size=16)
    new, comparison = fit("sales", read(rows), previous=old, horizon=3)
    assert new.trial_cutoff < old.trial_cutoff
    assert comparison.new != pytest.approx(new.card.scores["personal"], rel=0.05)
    again = fit("sales", read(rows), previous=new, horizon=3)[1]
    assert again.new == again.previous == pytest.approx(new.card.scores["personal"], rel=0.01)
    # A model that reads a column which is gone could answer no request.
    needing = replace(new, kinds=new.kinds | {"gone": "number"})
    assert fit("sales", read(rows), previous=needing, horizon=3)[1] is None
