"""Where the shared track's results lie in a job's state."""

from fedkg.task.stage import State

WEIGHTS = "recommender.weights"
"""Those of `scorer.SHARED`."""
POPULARITY = "popularity.places"
"""Denoised."""
COUNTS = "counts.values"
"""The noisy sum of `statistics.contribution` over all users."""
DEVIATION = "counts.deviation"
UNITS = "counts.units"

# The shared models have about a thousand weights, and noise no longer matters with so many users. Past
# that, all users are counted for popularity, and each later stage takes a fresh sample of this size.
ENOUGH_USERS = 20_000


def sample_rate(state: State) -> float:
    return ENOUGH_USERS / max(float(state[UNITS]), ENOUGH_USERS)
