from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fedkg.tasks.poi.common import candidate_sampling, examples, network, statistics
from fedkg.tasks.poi.common.candidate_pool import CandidatePool, PlaceIndex
from fedkg.tasks.poi.common.candidate_set import CandidateSet
from fedkg.tasks.poi.common.history import HISTORY_LENGTH, History
from fedkg.tasks.poi.common.places import Places, Retriever, position_km
from fedkg.tasks.poi.common.scorer import SHARED, prior_logits
from fedkg.tasks.poi.personal import evaluation
from fedkg.tasks.poi.personal.pkd import PERSONAL
from fedkg.tasks.poi.personal.ranker import PersonalRanker
from fedkg.tasks.poi.personal.windows import MAX_REQUESTS, STRIDE, request_windows

PLACES = 400


def scattered(count, seed=0):
    rng = np.random.default_rng(seed)
    position = position_km(rng.uniform(0, 0.1, count), rng.uniform(0, 0.1, count))
    return Places(position, rng.integers(-1, 4, count).astype(np.int32), 4)


TOWN = scattered(PLACES)
PLACE_INDEX = PlaceIndex(
    TOWN, statistics.PlaceCounts.of(np.random.default_rng(1).exponential(size=statistics.size(TOWN)), TOWN)
)

# A place of -1 is in no catalogue and has no coordinates. Gaps of 0 make check-ins share a second.
visits = st.lists(
    st.tuples(st.integers(-1, 40), st.sampled_from([0, 1, 600, 30_000, 10**6, 10**9])),
    min_size=2,
    max_size=40,
)


def rows_of(steps):
    place, gap = np.array(steps).T
    unknown = np.full(len(place), np.nan)
    columns = {"time": np.cumsum(gap), "place": place, "own_place": place + 1}
    return columns | dict.fromkeys(("utc_offset", "latitude", "longitude"), unknown)


def pool_of(rows, time):
    history = History.of_one(rows, TOWN)
    return CandidatePool(
        history, history.queries(np.array([time]), np.full((1, len(time)), np.nan)), PLACE_INDEX
    )


def everything_in(pool):
    return CandidateSet(
        pool, candidate_sampling.top_candidates(pool, np.array([0]), PLACES, known=pool.user.known)
    )


def probabilities(pool):
    candidates = everything_in(pool)
    logits = PersonalRanker(shared=SHARED.start(0, output=0.3).numpy())(with_extra(candidates.features()))
    offered = candidates.choice.weight > 0
    return dict(zip(candidates.place.take(candidates.slots)[offered], softmax(logits[offered]), strict=True))


def with_extra(features):
    """With ones for the collaborative features."""
    more = ((0, PERSONAL.architecture.extra), (0, 0), (0, 0))
    known, new = (np.pad(each, more, constant_values=1) for each in (features.known, features.new))
    return replace(features, known=known, new=new)


@given(visits, visits, st.sampled_from([0, 5, 10**5]))
def test_a_query_knows_nothing_of_later_check_ins(past, future, wait):
    rows = rows_of(past)
    now = [rows["time"][-1] + 1]
    longer = rows_of([*past, (future[0][0], 1 + wait), *future[1:]])
    assert probabilities(pool_of(longer, now)) == pytest.approx(
        probabilities(pool_of(rows, now)), rel=0.02, abs=1e-6
    )


@given(visits)
def test_examples_are_finite_and_offer_the_visited_place(steps):
    found = examples.of_unit(rows_of([(0, 0), (0, 1), *steps]), PLACE_INDEX, 20, np.random.default_rng(0))
    for tensor in [] if found is None else found.tensors().values():
        assert tensor.isfinite().all()
    assert found is None or (found.weight.gather(1, found.label[:, None]) > 0).all()


def test_sampled_candidates_estimate_the_sum_over_all():
    pool = pool_of(rows_of([(place, 4000) for place in range(40)]), [10**6])
    repeated = np.zeros(3000, int)
    choice, _ = candidate_sampling.sample(
        pool, repeated, repeated - 1, repeated - 1, np.random.default_rng(0)
    )
    drawn, whole = (
        np.exp(network.prior_logits(each.features()))
        for each in (CandidateSet(pool, choice), everything_in(pool))
    )
    for part, total in zip(
        np.split(drawn.mean(0), [candidate_sampling.SAMPLED_KNOWN]), np.split(whole[0], [40]), strict=True
    ):
        assert part.sum() == pytest.approx(total.sum(), rel=0.03)


@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 1)), min_size=1, max_size=600))
def test_windows_are_bounded_and_serve_each_request_once(requests):
    end, group = np.array(requests * 3).T
    windows, served = request_windows(np.zeros_like(end), end, group)
    window = np.repeat(np.arange(len(windows.count)), windows.count)
    assert sorted(served) == np.flatnonzero(end).tolist() and (windows.count <= MAX_REQUESTS).all()
    assert (windows.end - windows.begin < HISTORY_LENGTH + STRIDE).all()
    assert (windows.end[window] >= end[served]).all()
    assert (end[served] - windows.begin[window] >= np.minimum(end[served], HISTORY_LENGTH)).all()
    assert len(set(zip(window, group[served], strict=True))) == len(windows.count)


def test_local_time_follows_the_offset_or_else_the_sun():
    rows = rows_of([(-1, 0), (-1, 3600)]) | {"latitude": np.zeros(2), "longitude": np.full(2, 90.0)}
    rows["utc_offset"] = np.array([np.nan, -7200])
    history = History.of_one(rows, TOWN)
    assert history.clock[0] % 24 == pytest.approx([6, 23])
    assert history.queries(np.array([[36_000]]), np.array([[np.nan]])).clock[0] % 24 == pytest.approx([8])


def test_retrieval_does_not_grow_with_the_catalogue_and_finds_near_and_popular_places():
    sizes = []
    for count in (1_000, 50_000):
        places, popularity = scattered(count), np.zeros(count)
        popularity[-100:] = 9
        found = Retriever.of(places, popularity).around(places.position[[77]])[0]
        assert np.argsort(np.linalg.norm(places.position - places.position[77], axis=1))[1] in found
        assert np.count_nonzero(popularity[found]) >= 12
        sizes.append(len(found))
    assert sizes[0] == sizes[1]


@given(visits)
def test_a_users_counts_fit_the_clip(steps):
    history = History.of_one(rows_of(steps), TOWN)
    index, value = statistics.contribution(history, TOWN)
    assert (np.diff(index) > 0).all() and (index < statistics.size(TOWN)).all()
    assert np.linalg.norm(value) == pytest.approx(1 if (history.place >= 0).any() else 0, abs=1e-5)


def test_denoising_beats_cutting_at_zero():
    rng = np.random.default_rng(0)
    places = scattered(5_000)
    truth = rng.lognormal(-1, 1.3, 5_000) * (1 + 3 * (places.category == 1))
    noisy = truth + rng.normal(0, 2, 5_000)
    estimate = statistics.denoise(noisy, 2.0, places)
    assert (estimate >= 0).all()
    assert np.square(estimate - truth).mean() < 0.6 * np.square(np.maximum(noisy, 0) - truth).mean()


def test_a_widened_scorer_starts_with_the_same_scores():
    found = examples.of_unit(
        rows_of([(p % 7, 9000) for p in range(30)]), PLACE_INDEX, 20, np.random.default_rng(0)
    )
    more = examples.Examples.of(with_extra(found.features()), found.label.numpy())
    weights = torch.randn(SHARED.size, generator=torch.Generator().manual_seed(0)) / 5
    wide = PERSONAL(PERSONAL.widened(SHARED, weights, 0), more)
    torch.testing.assert_close(wide, SHARED(weights, found), atol=1e-4, rtol=1e-4)


def test_the_ensemble_in_numpy_gives_the_logits_that_torch_trained():
    found = examples.of_unit(
        rows_of([(p % 19, 9000) for p in range(130)]), PLACE_INDEX, 99, np.random.default_rng(0)
    )
    found = examples.Examples.of(with_extra(found.features()), found.label.numpy())
    scorers, rng = (SHARED, PERSONAL, PERSONAL), torch.Generator().manual_seed(0)
    weights = [torch.randn(scorer.size, generator=rng) / 5 for scorer in scorers]
    ranker = PersonalRanker(
        **{name: each.numpy() for name, each in zip(("shared", "local", "student"), weights, strict=True)}
    )
    logits = ranker.ensemble_logits(found.features(), prior_logits(found).numpy())
    for fast, scorer, each in zip(logits, scorers, weights, strict=False):
        assert fast == pytest.approx(scorer(each, found).numpy(), abs=1e-4)


def test_scores_of_known_ranks():
    scores = evaluation.score([1, 3, 11, np.inf], [False, False, True, True])
    assert scores["all"] == evaluation.Accuracy(4, 0.25, 0.5, 0.375)
    assert scores["revisits"].acc10 == 1 and scores["new"] == evaluation.Accuracy(2, 0, 0, 0)
