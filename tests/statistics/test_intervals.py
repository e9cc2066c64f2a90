"""The intervals cover as often as they say."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedkg.task.registry import get_task
from fedkg.tasks.statistics.common import intervals
from fedkg_crypto import noise

RUNS = 20_000
EDGES = np.array([0, 1, 2, 4, 8, 16, 32.0])


def noised(totals):
    return np.array(totals) + np.random.default_rng(0).normal(0, 1, (RUNS, len(totals)))


def coverage(found, truth):
    return np.mean((found.low <= truth) & (truth <= found.high))


@pytest.mark.parametrize("rows", [8, 30, 10_000])
@pytest.mark.parametrize("part", [0.03, 0.5, 0.8])
def test_a_means_interval_covers_in_small_groups_too(rows, part):
    found = intervals.mean(noised([rows * (1 - part), rows * part]), 1, -10, 30)
    assert 0.94 < coverage(found, -10 + 40 * part) < 0.965
    assert found.low.min() >= -10 and found.high.max() <= 30


@pytest.mark.parametrize("rows", [100, 10_000])
@pytest.mark.parametrize("level", [0.1, 0.5, 0.9])
def test_a_quantiles_interval_covers_with_uneven_bins(rows, level):
    shares = np.array([0.06, 0.2, 0.3, 0.24, 0.14, 0.06])
    truth = np.interp(level, np.append(0, shares.cumsum()), EDGES)
    assert intervals.quantile(rows * shares[None], 0, EDGES, level).estimate == pytest.approx(truth)
    assert 0.94 < coverage(intervals.quantile(noised(rows * shares), 1, EDGES, level), truth) < 0.96


@pytest.mark.parametrize(
    "counts", [[1, 0, 0, 0, 0, 0], [0, 3, 0, 0, 0, 4], [50, 0, 0, 0, 0, 51], [0, 0, 0, 0, 0, 9]]
)
def test_a_tiny_or_gapped_group_errs_on_the_wide_side_and_holds_its_estimate(counts):
    for level in 0.05, 0.5, 0.95:
        [truth] = intervals.quantile(np.array([counts], float), 0, EDGES, level).estimate
        found = intervals.quantile(noised(counts), 1, EDGES, level)
        assert coverage(found, truth) > 0.94
        assert not (found.estimate < found.low).any() and not (found.estimate > found.high).any()


def test_an_empty_group_is_nearly_always_blank_and_quantiles_keep_their_order():
    assert np.isnan(intervals.mean(noised([0, 0]), 1, 0, 1).estimate).mean() > 0.97
    low, high = (intervals.quantile(noised([2] * 6), 1, EDGES, level).estimate for level in (0.49, 0.5))
    assert not (low > high + 1e-12).any() and np.isfinite(low).mean() > 0.9


@pytest.mark.promises
def test_whole_jobs_cover_the_bounded_true_values_with_the_error_that_was_paid_for(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from intervals import measure

    monkeypatch.setattr(noise, "os", SimpleNamespace(urandom=np.random.default_rng(0).bytes))
    rows = measure(tmp_path, get_task("statistics").write_demo_data(tmp_path), runs=50)
    figures, covered, error = np.array([row[2:] for row in rows]).T
    assert len({row[1] for row in rows}) == 6
    assert 0.94 < np.average(covered, weights=figures) < 0.96 and covered.min() > 0.91
    assert 1 < np.average(error, weights=figures) < 1.1 and error.max() < 1.2
