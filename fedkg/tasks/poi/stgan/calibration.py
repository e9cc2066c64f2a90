"""Calibrates a generator to the released flows, hours and popularity.

The method is iterative proportional fitting on pilot samples. It reads only releases, so it costs no budget.
"""

import numpy as np
import torch

from fedkg.task.stage import State
from fedkg.tasks.poi.common import place_profiles, statistics
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import places_of
from fedkg.tasks.poi.common.state_keys import COUNTS, DEVIATION, POPULARITY
from fedkg.tasks.poi.stgan import flows, homes
from fedkg.tasks.poi.stgan.flows import DAY_ENTRY, DAYS, HOUR_ENTRY, HOURS, MOVES, REGIONS
from fedkg.tasks.poi.stgan.rollout import Biases, sample_trajectories
from fedkg.tasks.poi.stgan.spatial_index import CELLS, spatial_index_of

# All of these are tuned.
_PILOT_USERS, _PILOT_LENGTH = 2_000, 48
_RATES = (1.0, 1.0, 0.7, 0.4)
_PRIOR_SPREAD = 0.5
"""How far the truth is expected to lie from the generator's own figure, as a share of it."""
_CLEAR = 3.5
"""Noise hardly ever moves an entry by this many deviations."""
_CATEGORY_SMOOTHING = 2.0
_PRIOR_POPULARITY = 2.0


def calibrated(state: State, catalog: Catalog, rng: np.random.Generator) -> tuple[State, Biases]:
    """The state with new shares of homes, and the biases to sample it with."""
    biases = Biases.none(catalog)
    if flows.VALUES not in state:
        return state, biases
    profiles = place_profiles.Profiles.of(*place_profiles.released(state), state[POPULARITY].numpy())
    biases = biases._replace(category_hours=_category_hours(state, catalog), profiles=profiles)
    noisy, deviation = state[flows.VALUES].double().numpy(), float(state[flows.DEVIATION])
    mass = noisy[DAYS].sum()
    if mass <= _CLEAR * deviation * np.sqrt(7):
        return state, biases
    target, popularity = None, homes.popularity_in(state, len(catalog))
    for rate in _RATES:
        paths = sample_trajectories(state, catalog, _PILOT_USERS, rng, _PILOT_LENGTH, biases)
        user = np.cumsum(paths.position == 0)
        pilot = np.bincount(
            *flows.entries(user, paths.place, paths.time, spatial_index_of(catalog)), flows.SIZE
        )
        pilot *= mass / pilot[DAYS].sum()
        if target is None:
            target = _posterior(noisy, deviation, pilot)
        wanted, found = (each[MOVES].reshape(REGIONS, REGIONS) + 1e-5 * mass for each in (target, pilot))
        leaving = _log_ratio(wanted.sum(1), found.sum(1))
        hours, days = (
            _log_ratio(target[part] + 1e-4 * mass, pilot[part] + 1e-4 * mass) for part in (HOURS, DAYS)
        )
        # The hours say how weekends compare with workdays, so the days may not say it again.
        days -= np.repeat([days[:5].mean(), days[5:].mean()], [5, 2])
        step = hours[HOUR_ENTRY - HOURS.start] + days[DAY_ENTRY - DAYS.start]
        biases = biases._replace(
            moves=biases.moves + rate * (_log_ratio(wanted, found) - leaving[:, None]).clip(-2, 2),
            hours=biases.hours + rate * step.clip(-2, 2),
            first_hours=_week(target),
            attraction=biases.attraction * _shortfall(user, paths.place, popularity) ** rate,
        )
        cells = state[homes.CELL_SHARES].numpy() * np.repeat(
            np.exp(rate * leaving.clip(-1, 1) / 2), CELLS // REGIONS
        )
        state = {**state, homes.CELL_SHARES: torch.from_numpy(cells)}
    return state, biases


def _shortfall(user: Array, place: Array, popularity: Array) -> Array:
    """Each place's popularity over that in a pilot, shrunk towards the ratio of places about as popular."""
    user, place = np.divmod(np.unique(user * len(popularity) + place), len(popularity))
    found = np.bincount(place, np.bincount(user)[user] ** -0.5, len(popularity))
    wanted, level = (
        popularity * found.sum() / popularity.sum(),
        np.log2(popularity / popularity.min()).astype(int),
    )
    found_at_level, wanted_at_level = (
        np.bincount(level, each) + _PRIOR_POPULARITY for each in (found, wanted)
    )
    usual = (found_at_level / wanted_at_level)[level]
    ratio: Array = (wanted + _PRIOR_POPULARITY) / (found + _PRIOR_POPULARITY * usual)
    return ratio.clip(1 / 3, 3)


def _posterior(noisy: Array, deviation: float, expected: Array) -> Array:
    """Each entry's mean under a Gaussian prior around the generator's figure, unless it lies far off."""
    prior = np.square(_PRIOR_SPREAD * expected)
    beyond = (np.abs(noisy - expected) / (deviation + 1e-9) - _CLEAR + 0.5).clip(0, 1)
    weight = np.maximum(prior / (prior + deviation**2 + 1e-18), beyond)
    mean: Array = np.maximum(expected + weight * (noisy - expected), 0)
    return mean


def _log_ratio(wanted: Array, found: Array) -> Array:
    ratio: Array = np.log(wanted / wanted.sum()) - np.log(found / found.sum())
    return ratio


def _week(target: Array) -> Array:
    """Each hour of the week's share of check-ins."""
    hours = (target[HOUR_ENTRY] + 1e-9).reshape(7, 24)
    week: Array = (hours / hours.sum(1, keepdims=True)).ravel() * (target[DAY_ENTRY] + 1e-9)
    week /= week.sum()
    return week


def _category_hours(state: State, catalog: Catalog) -> Array:
    places, popularity = places_of(catalog), state[POPULARITY].numpy()
    table = statistics.discounted(
        state[COUNTS][len(places) :].numpy(), float(state[DEVIATION]), popularity, places
    )
    counts = statistics.PlaceCounts.of(np.concatenate([popularity, table]), places)
    lifts, _ = statistics.lifts(
        counts.categories[None], counts.average, _CATEGORY_SMOOTHING, np.arange(24)[None] + 0.5
    )
    logs: Array = np.log(lifts[0])
    return logs
