"""The names of the shared track's results in a job's state."""

import math

from fedkg.task.stage import State

WEIGHTS = "recommender.weights"
"""The weights of `scorer.SHARED`."""
DISCOVERY_WEIGHTS = "discovery.weights"
"""The weights of `scorer.SHARED_DISCOVERY`."""
POPULARITY = "popularity.places"
"""Each place's denoised count."""
COUNTS = "counts.values"
"""The noisy sum of `statistics.contribution` over all users."""
DEVIATION = "counts.deviation"
"""The standard deviation of the noise in each entry of `COUNTS`."""
PROFILES = "profiles.values"
"""The noisy sum of `place_profiles.contribution` over all users."""
PROFILES_DEVIATION = "profiles.deviation"
UNITS = "counts.units"
"""The noisy number of users in all silos."""

# Tuned: the shared models have about a thousand weights, so noise no longer matters with this many users.
# Beyond that, all users are counted for popularity, and each later stage takes a fresh sample of this size.
ENOUGH_USERS = 20_000


def sample_rate(state: State, enough: float = math.inf) -> float:
    """For a stage that needs no more than `enough` users."""
    enough = min(enough, ENOUGH_USERS)
    return enough / max(float(state[UNITS]), enough)
