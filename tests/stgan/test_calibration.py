from datetime import date

import numpy as np
import pytest
import torch

from fedkg.errors import InputError
from fedkg.tasks.poi.common import place_profiles, statistics
from fedkg.tasks.poi.common.places import places_of
from fedkg.tasks.poi.common.state_keys import COUNTS, DEVIATION, POPULARITY, PROFILES, PROFILES_DEVIATION
from fedkg.tasks.poi.personal import synthesis
from fedkg.tasks.poi.report import fidelity
from fedkg.tasks.poi.stgan import calibration, flows, homes, training
from fedkg.tasks.poi.stgan.spatial_index import spatial_index_of

DAY = 86_400


@pytest.fixture(autouse=True)
def small_pilots(monkeypatch):
    monkeypatch.setattr(calibration, "_PILOT_USERS", 600)
    monkeypatch.setattr(calibration, "_PILOT_LENGTH", 16)


def generator_with(values, deviation, town, changes={}):  # noqa: B006
    released = {
        flows.VALUES: torch.from_numpy(values).float(),
        flows.DEVIATION: torch.tensor(deviation),
        POPULARITY: torch.ones(len(town)),
        COUNTS: torch.zeros(statistics.size(places_of(town))),
        DEVIATION: torch.tensor(1.0),
        PROFILES: torch.zeros(place_profiles.SIZE),
        PROFILES_DEVIATION: torch.tensor(1.0),
        homes.LENGTH_SHARES: torch.eye(10)[4],
    }
    state = synthesis.generator_state(training.untrained_state() | released | changes)
    synthesis.check_generator(state, town, "model")
    return state


def test_calibration_brings_flows_and_weekdays_towards_the_released_ones(town, regulars, units_of):
    # The regulars live in the west, and check in from one Sunday to its Monday.
    entry, value = flows.entries(regulars.user, regulars.match(town), regulars.time, spatial_index_of(town))
    noisy = 10 * np.bincount(entry, value, flows.SIZE) + np.random.default_rng(0).normal(0, 2, flows.SIZE)
    state, truth = generator_with(noisy, 2.0, town), fidelity.structure(units_of(regulars), town)
    before, after = (
        fidelity.divergences(truth, fidelity.structure(units_of(make(state, town, 300, 0)), town))
        for make in (synthesis.sample, synthesis.synthesize)
    )
    assert (
        after["flows"] < 0.8 * before["flows"]
        and after["hours of the week"] < 0.5 * before["hours of the week"]
    )


def test_calibration_gives_a_landmark_its_share_of_visitors_and_its_hours(town):
    popularity, profiles = (
        torch.ones(len(town)),
        torch.zeros(place_profiles.MAX_PLACES, place_profiles.COLUMNS),
    )
    popularity[:2] = len(town) / 15
    # As if the first were visited at 9:00, and the second at 21:00.
    contexts = place_profiles.context_of(np.array([9.0, 21.0]), np.ones(2), np.ones(2))
    profiles[:2] = 50 * torch.from_numpy(np.column_stack([contexts, [0.5, 0.5]]))
    changes = {POPULARITY: popularity, PROFILES: profiles.flatten()}
    state = generator_with(np.full(flows.SIZE, 100.0), 1.0, town, changes)
    misses, mornings = [], []
    for make in synthesis.sample, synthesis.synthesize:
        table = make(state, town, 600, 0)
        table = table.select(table.first_visits)
        place, hour = table.match(town), flows.hour_of_week(table.time, table.longitude) % 24
        misses.append(abs(np.mean(place < 2) - float(popularity[:2].sum() / popularity.sum())))
        mornings.append([np.mean((hour[place == each] > 3) & (hour[place == each] < 15)) for each in (0, 1)])
    assert misses[1] < misses[0]
    assert abs(np.subtract(*mornings[0])) < 0.15 < 0.3 < np.subtract(*mornings[1])


@pytest.mark.parametrize("scale", [0, -1e10, 1e-3, 1e10])
def test_any_released_flows_give_valid_histories(town, scale):
    values = scale * np.random.default_rng(0).normal(0.3, 1, flows.SIZE)
    profiles = {PROFILES: torch.from_numpy(np.resize(values, place_profiles.SIZE)).float()}
    table = synthesis.synthesize(generator_with(values, 0.0, town, profiles), town, 5, 0)
    assert len(table.users) == 5 and (np.diff(table.time)[np.diff(table.user) == 0] > 0).all()


def test_a_users_flows_fit_the_clip_and_owe_nothing_to_the_next_user(town):
    rng, index = np.random.default_rng(0), spatial_index_of(town)
    user = np.repeat(np.arange(6), [1, 2, 3, 20, 100, 256])
    place, time = rng.integers(20, size=len(user)), np.sort(rng.integers(-(10**9), 10**9, len(user)))
    each = [
        np.bincount(*flows.entries(user[own], place[own], time[own], index), flows.SIZE)
        for own in user == np.arange(6)[:, None]
    ]
    assert all(0 < np.linalg.norm(vector) <= 1 for vector in each)
    assert sum(each) == pytest.approx(np.bincount(*flows.entries(user, place, time, index), flows.SIZE))


def test_histories_lie_between_the_dates_on_their_own_weekdays(town):
    state = generator_with(np.zeros(flows.SIZE), 1.0, town)
    whole = synthesis.sample(state, town, 200, 0)
    table = synthesis.synthesize(state, town, 200, 0, date(2031, 3, 5), date(2031, 8, 31))
    days = table.time.astype("datetime64[s]").astype("datetime64[D]")
    assert np.datetime64("2031-03-05") <= days.min() <= np.datetime64("2031-03-08")
    assert np.datetime64("2031-08-28") <= days.max() <= np.datetime64("2031-08-31")
    first, original = (each.time[each.starts[:-1]] % (7 * DAY) for each in (table, whole))
    assert first.tolist() == original.tolist()


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (date(2030, 1, 1), date(2030, 1, 6), "a week"),
        (date(1800, 1, 1), None, "1901"),
        (date(2030, 1, 1), date(2300, 1, 1), "2199"),
    ],
)
def test_unusable_dates_are_refused(town, start, end, cause):
    with pytest.raises(InputError, match=cause):
        synthesis.synthesize(training.untrained_state(), town, 1, 0, start, end)
