"""Shrinks one column's noisy effects by empirical Bayes.

The effects have a Gaussian prior. That of a number's bins is a random walk plus independent noise; that of
categories is independent noise around a common mean. Its variances are those under which the evidence is
most likely, so a column that shows only noise is flattened, and a sharp step is kept.
"""

from itertools import product

import numpy as np

from fedkg.task.tabular.common.objectives import Array

_WALK_VARIANCES = (1e-3, 0.01, 0.1, 1, 10)
_BIN_VARIANCES = (1e-4, 1e-3, 0.01, 0.1, 1)
_CATEGORY_VARIANCES = np.geomspace(3e-4, 3, 9)
# Of the level that all bins share: nearly flat, since the intercept decides it.
_LEVEL_VARIANCE = 10.0
# The prior is chosen as if the evidence were this much noisier, since other columns' errors are in it. Tuned.
_CAUTION = 1.5


def _covariance(bins: int, walk: float, independent: float) -> Array:
    position = np.linspace(0, 1, bins)
    return np.asarray(
        walk * np.minimum.outer(position, position) + independent * np.eye(bins) + _LEVEL_VARIANCE
    )


def smooth_bins(effects: Array, evidence: Array, variance: Array) -> tuple[Array, Array]:
    """The posterior mean given `effects`, under the prior that `evidence` chooses. All are [bins].

    Also gives the weight of each bin's own effect in its result.
    """
    priors = np.array([_covariance(len(effects), *each) for each in product(_WALK_VARIANCES, _BIN_VARIANCES)])
    marginal = priors + np.diag(_CAUTION * variance)
    deviance = np.linalg.slogdet(marginal)[1] + np.linalg.solve(marginal, evidence) @ evidence
    prior = priors[deviance.argmin()]
    smoother = np.linalg.solve(prior + np.diag(variance), prior).T
    return smoother @ effects, smoother.diagonal()


def smooth_categories(effects: Array, evidence: Array, variance: Array) -> tuple[Array, Array]:
    """The same for categories."""
    marginal = _CATEGORY_VARIANCES[:, None] + _CAUTION * variance
    prior = _CATEGORY_VARIANCES[(np.log(marginal) + np.square(evidence) / marginal).sum(1).argmin()]
    mean = np.average(effects, weights=1 / (prior + variance))
    kept = prior / (prior + variance)
    return mean + (effects - mean) * kept, kept
