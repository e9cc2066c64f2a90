import lightgbm
import numpy as np
import pytest

from fedkg.tasks.sales.personal.forest import MAX_LEAVES, Forest


@pytest.mark.parametrize(("seed", "leaves", "signal"), [(0, MAX_LEAVES, 1), (1, 5, 1), (2, 5, 0)])
def test_the_forest_gives_what_lightgbm_gives(seed, leaves, signal):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(3000, 5)).round(1).astype(np.float32)
    inputs[:1500, :2] = np.where(rng.random((1500, 2)) < 0.2, np.nan, inputs[:1500, :2])
    target = 3 + signal * (np.nan_to_num(inputs, nan=2) ** 2 @ np.arange(1, 6))
    options = {"num_leaves": leaves, "min_data_in_leaf": 5, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(options, lightgbm.Dataset(inputs[:1500], target[:1500]), 20)
    unseen = np.where(
        rng.random(inputs.shape) < 0.1, rng.choice([np.nan, 0, 1e30, -1e30], inputs.shape), inputs
    )
    unseen = unseen.astype(np.float32)
    np.testing.assert_allclose(Forest.of(booster.dump_model()).predict(unseen), booster.predict(unseen))
