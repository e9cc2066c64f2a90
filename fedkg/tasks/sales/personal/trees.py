"""Gradient-boosted trees that correct a mix of the baseline and the yearly shapes."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.windows import Windows
from fedkg.tasks.sales.personal.blend import best_mix
from fedkg.tasks.sales.personal.forest import MAX_LEAVES, Forest
from fedkg.tasks.sales.personal.splits import weighted_sample

# All tuned.
_MIN_ROWS, _TRIAL_ROWS, _FINAL_ROWS, _ROUNDS = 2000, 60_000, 180_000, 240
_MANY_SERIES = 200
_OPTIONS = {
    "objective": "huber",
    "alpha": 0.15,
    "learning_rate": 0.15,
    "num_leaves": MAX_LEAVES,
    "min_data_in_leaf": 200,
    "feature_fraction": 0.5,
    "max_bin": 31,
    "extra_trees": True,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
_MAX_WEIGHT = 0.99  # A quantile: no series may outweigh the rest.


def _parts(windows: Windows) -> Array:
    return np.stack([windows[name] for name in ("baseline", "own_shape", "group_shape")])


def _inputs(windows: Windows, rows: Any, *, spare: bool) -> Array:
    names = ("tree_inputs", "spare_inputs")[: 1 + spare]
    return np.concatenate([windows[name][rows] for name in names], axis=-1)


@dataclass(frozen=True)
class Trees:
    forest: Forest
    mix: tuple[float, ...]
    """The weights of the baseline and the two shapes, from which the trees start."""
    spare: bool
    """Whether they read the columns that the baseline left out."""

    @classmethod
    def fit(cls, windows: Windows, seed: int, *, spare: bool, final: bool = False) -> Self | None:
        """None with too few rows. The loss is Huber's, with more weight on larger series."""
        parts = _parts(windows)
        usable = (windows["mask"] > 0) & (parts[0] > 0) & ~windows["intermittent"][:, None]
        if usable.sum() < _MIN_ROWS:
            return None
        import lightgbm

        mix = best_mix(parts, windows, usable & windows["has_last_year"])
        # Errors count in units of sales, so rows are drawn, and then weighted, by the root of their scale.
        candidates = np.nonzero(usable)
        weights = np.sqrt(windows["scale"][candidates[0]])
        weights = weights.clip(max=np.quantile(weights, _MAX_WEIGHT))
        sample = np.sort(
            weighted_sample(weights, _FINAL_ROWS if final else _TRIAL_ROWS, np.random.default_rng(seed))
        )
        rows, weights = (candidates[0][sample], candidates[1][sample]), weights[sample]
        residuals = windows["target"][rows] - np.array(mix) @ parts[:, rows[0], rows[1]]
        data = lightgbm.Dataset(
            _inputs(windows, rows, spare=spare), residuals, weight=weights / weights.mean()
        )
        # With few series, trees mostly learn the dates by heart.
        rounds = math.ceil(_ROUNDS * min(len(np.unique(windows["series"])) / _MANY_SERIES, 1) ** 0.5)
        booster = lightgbm.train(_OPTIONS | {"seed": seed % 2**31}, data, rounds)
        return cls(Forest.of(booster.dump_model()), mix, spare)

    def predict(self, windows: Windows) -> Array:
        """In units of each window's scale. [windows, leads]"""
        forecast = np.tensordot(np.array(self.mix, np.float32), _parts(windows), 1)
        if (rows := windows["baseline"] > 0).any():
            forecast[rows] += self.forest.predict(_inputs(windows, rows, spare=self.spare))
        return forecast.clip(0)
