"""Where the shared track's results lie in a job's state, and how both tracks read them."""

from fedkg.tasks.poi.scorer import SHARED, Scorer
from fedkg.tasks.poi.statistics import Profile
from fedkg.track import State
from fedkg.weights import with_weights

SCORER = "recommender"
POPULARITY = "popularity.places"
"""Denoised."""
COUNTS = "counts.values"
"""The noisy sum of `statistics.contribution` over all users."""
DEVIATION = "counts.deviation"
UNITS = "counts.units"


def scorer_in(state: State) -> Scorer:
    return with_weights(Scorer(SHARED), state, SCORER)


def profile_in(state: State) -> Profile:
    popularity = state[POPULARITY].numpy()
    return Profile.of(popularity, state[COUNTS][len(popularity) :].numpy(), float(state[DEVIATION]))
