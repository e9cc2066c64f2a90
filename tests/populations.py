"""Populations of units that a test lists itself."""

from functools import partial
from types import SimpleNamespace

import numpy as np

from fedkg.engine.bounds import Bounds
from fedkg.engine.plan import lay_out
from fedkg.privacy import bookkeeping
from fedkg.privacy.population import Population
from fedkg.task.stage import Stage, Statistic
from fedkg.task.units import Units


def listed(units):
    return Units([unit.id for unit in units], lambda number: units[number].rows)


def population_of(context, units, secret=bytes(8), **options):
    return Population(context, listed(units), secret=secret, **options)


def job_of(stage):
    """As much of a job as a hostile `Trial` needs."""
    return SimpleNamespace(
        spec=SimpleNamespace(steps=lay_out([stage]), groups=1),
        context=None,
        bounds=Bounds({}),
        population=partial(Population, None),
    )


def factor_every_matrix(monkeypatch):
    """However small, so that tiny models take the path of large ones."""
    monkeypatch.setattr(bookkeeping, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr(bookkeeping, "_values", lambda calls, weight: 0)


class Bins(Stage):
    """Each unit adds its draw to its own bin. The test gives the query, and the state the sample rate."""

    def sample_rate(self, context, state):
        return state.get("rate", 1.0)

    @staticmethod
    def encode(prepared, unit, rng):
        if unit.id == "13":
            raise ValueError("unlucky")
        return {"index": np.array([int(unit.id)]), "value": np.array([0.5 + rng.random() / 2], np.float32)}

    def query(self, context, state):
        return Statistic(200)

    def apply_update(self, context, step, state, total):
        return state
