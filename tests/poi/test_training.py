from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedkg
from fedkg import simulate
from fedkg.engine.plan import lay_out
from fedkg.tasks.poi.common import place_hours, state_keys
from fedkg.tasks.poi.common.candidate_sampling import top_candidates
from fedkg.tasks.poi.common.candidate_set import CANDIDATE_FEATURES
from fedkg.tasks.poi.common.scorer import SHARED, kl_divergence, prior_logits
from fedkg.tasks.poi.common.user_features import USER_FEATURES
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.data.tables import read, units
from fedkg.tasks.poi.personal import data_splits, fitting
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.collaborative_features import COLLABORATIVE_FEATURES
from fedkg.tasks.poi.personal.discovery_features import FEATURES, top_discoveries
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.ranker import PersonalRanker
from fedkg.tasks.poi.personal.windows import latest_windows
from fedkg.tasks.poi.shared import gkd, natural_gradient
from fedkg.tasks.poi.shared.stages import initial_state, stages

LATER = "2024-01-09T08:30:00Z"


@pytest.fixture(scope="module")
def plain(run):
    """A context without the slow parts that a test does not look at."""
    return replace(run.context, settings=PlaceSettings(stgan=False))


def test_the_shared_and_the_personal_model_beat_most_visited(run):
    for fit in run.fits.values():
        assert min(fit.scores["shared"], fit.scores["personal"]) > fit.scores["most visited"] + 0.15
        assert {"pkd_loss", "distillation_weight", "synthetic_weight", "shared_weight"} <= set(fit.metrics)


def test_the_released_popularity_finds_the_landmarks(run):
    assert set(run.state[state_keys.POPULARITY].topk(3).indices.tolist()) == {0, 1, 2}
    assert run.state[state_keys.UNITS] == pytest.approx(300, abs=50)


def test_a_newcomer_learns_of_places_that_its_users_never_visited(run, plain, commuters, ask):
    frame = commuters("late", 10, landmarks=())
    joined, alone = (fitting.fit(read(frame), plain, state, None).model for state in (run.state, None))

    def landmarks_offered(model):
        answers = (ask(model, frame, user, LATER, 6) for user in frame.user_id.unique())
        return sum(place.poi_id in ("000", "001", "002") for answer in answers for place in answer)

    assert landmarks_offered(joined) >= 10 + landmarks_offered(alone)


def test_a_user_is_left_out_of_their_own_collaborative_features(frames, catalog):
    frame = frames["east"]
    table, others = read(frame), read(frame[frame.user_id != "east-3"].head(150))
    both = read(pd.concat([frame[frame.user_id != "east-3"].head(150), frame[frame.user_id == "east-3"]]))
    seen = []
    # The other two collaborative features depend on the average category, which includes the user.
    names = (
        "log_popularity",
        "log_visitors",
        "no_visitors",
        "moves_from_last_place",
        "similar_users",
        "recently_similar_users",
    )
    columns = list(map((*USER_FEATURES, *CANDIDATE_FEATURES, *COLLABORATIVE_FEATURES).index, names))
    for silo in (both, others):
        store = FeatureStore.of(silo, catalog, None, 0)
        user, users = np.flatnonzero(table.users == "east-3"), store.numbers_of(["east-3"])
        history = latest_windows(table, user).history(table, store.own_places, np.array([0]))
        pool = store.pool(
            users, history, history.queries(history.hours[:, -1:] * 3600 + 60, np.zeros((1, 1)))
        )
        choice = top_candidates(pool, np.array([0]), 1, known=pool.user.known)
        seen.append(store.candidates(users, pool, choice).features().known[columns])
    assert seen[0] == pytest.approx(seen[1], abs=0.01)


def test_a_corrupted_shared_scorer_gets_no_weight(run, plain):
    corrupted = torch.randn(SHARED.size, generator=torch.Generator().manual_seed(0)) * 30
    fit = fitting.fit(run.tables["east"], plain, {**run.state, state_keys.WEIGHTS: corrupted}, None)
    assert fit.metrics["shared_weight"] < 0.01
    assert fit.scores["personal"] > fit.scores["most visited"] + 0.15 > fit.scores["shared"]


def test_discovery_finds_the_landmarks_whatever_the_shared_scorer(run, plain):
    table, scale = run.tables["west"], torch.randn(SHARED.size, generator=torch.Generator().manual_seed(0))
    landmarks = np.flatnonzero(
        table.first_visits & np.isin(table.place_ids[table.place], ["000", "001", "002"])
    )
    model = fitting.fit(table, plain, {**run.state, state_keys.WEIGHTS: 30 * scale}, None).model
    assert model.ranker.discovery_blend.tolist() == [1, 0]
    for each in model, run.models["west"]:
        assert (each.ranks(table, landmarks, CandidateFilter(new_only=True)) <= 10).mean() > 0.8


def test_discovery_features_owe_nothing_to_the_users_own_or_anyones_later_visits(run, frames, catalog):
    frame = frames["east"]
    table, now = read(frame), frame.query("user_id == 'east-3'").timestamp.iloc[6]
    others = frame[frame.user_id != "east-3"]
    later = others.assign(
        timestamp=others.timestamp.where(others.timestamp < now, others.timestamp.str.replace("2024", "2025"))
    )
    seen = []
    for silo in map(read, (frame, others, later)):
        store = FeatureStore.of(silo, catalog, None, 0)
        user, users = np.flatnonzero(table.users == "east-3"), store.numbers_of(["east-3"])
        history = latest_windows(table, user).history(table, store.own_places, np.array([0]))
        pool = store.pool(users, history, history.queries_at(np.array([[6]])), also=np.arange(150)[None])
        features = store.discoveries(users, pool, top_discoveries(pool, np.array([0]), None)).features()
        seen.append(dict(zip(FEATURES, features.new[..., features.weight[0] > 0], strict=True)))
    for name in "log_gravity", "block_popularity", "district_popularity", "popularity_by_usual":
        assert seen[0][name] == pytest.approx(seen[1][name], abs=0.01), name
    assert seen[1]["trend_of_days"].std() > 0.1
    assert seen[1]["trend_of_days"] == pytest.approx(seen[2]["trend_of_days"], abs=1e-4)


def test_other_silos_hours_are_what_is_left_of_the_release(run, frames, catalog):
    """Without noise, a silo that subtracts its own part is left with the others' exactly."""
    step, tables = (
        next(each for each in lay_out(stages(PlaceSettings())) if each.stage.name == "hours"),
        run.tables,
    )
    prepared, rng = step.stage.prepare(run.context, run.state), np.random.default_rng(0)
    sums = {name: np.zeros(place_hours.SIZE) for name in tables}
    for name, table in tables.items():
        for inputs in filter(
            None, (step.stage.encode(prepared, unit, rng) for unit in units(table, run.context))
        ):
            assert np.linalg.norm(inputs["value"]) < 1 + 1e-6
            sums[name][inputs["index"]] += inputs["value"]
    exact = {
        state_keys.HOURS: torch.from_numpy(sum(sums.values())),
        state_keys.HOURS_DEVIATION: torch.tensor(0.0),
    }
    found = FeatureStore.of(tables["east"], catalog, {**run.state, **exact}, 0).other_hours
    assert found.visits.ravel() == pytest.approx(
        (sums["west"] + sums["north"])[: found.visits.size], abs=1e-3
    )
    # Cafes are visited at about 8:30.
    cafes = found.visits[[catalog.categories[kind] == "cafe" for kind in catalog.category[found.place]]]
    assert cafes.sum(0).argmax() == 2


def test_a_local_stgan_gives_pkd_synthetic_check_ins_to_try(run, monkeypatch):
    given, train = [], fitting.pkd.train
    monkeypatch.setattr(
        fitting.pkd, "train", lambda *some, **more: given.append(some[3]) or train(*some, **more)
    )
    fitting.fit(
        run.tables["west"], replace(run.context, settings=PlaceSettings(local_stgan=True)), run.state, None
    )
    assert len(given[0]) > 100


def test_a_model_is_promoted_only_if_no_worse(run, plain, model, monkeypatch):
    table = run.tables["east"]
    useless = PersonalRanker(shared=run.state[state_keys.WEIGHTS].numpy(), blend=np.float32([-9, 0, 0, 0]))
    assert fitting.fit(table, plain, run.state, replace(model, ranker=useless)).promotable
    monkeypatch.setattr(fitting.pkd, "train", lambda *_, **__: (useless, {}))
    assert not fitting.fit(table, plain, run.state, model).promotable


@pytest.mark.parametrize("rows", [0, 1, 2, 5])
def test_a_silo_with_next_to_no_data_still_gets_a_model(run, frames, ask, rows, tmp_path):
    table = run.tables["east"].select(np.arange(len(run.tables["east"])) < rows).compact()
    fitting.fit(table, run.context, run.state, None).carded(
        task="poi", method="private", guarantee=None
    ).save(tmp_path)
    answer = ask(fedkg.load(tmp_path), frames["east"], "east-0", LATER)
    assert len({place.poi_id for place in answer}) == 10


def test_lost_steps_leave_a_usable_state(plain):
    state = first = initial_state(plain, None)
    for step in lay_out(stages(plain.settings)):
        state = step.stage.apply_update(plain, step, state, None)
    assert all(state[name].shape == first[name].shape and state[name].isfinite().all() for name in first)


def test_the_basis_whitens_and_gkd_moves_towards_the_teacher(run, model):
    synthetic = gkd.synthetic_examples(run.state, model.catalog, model.feature_store.place_index, 0)
    state = natural_gradient.with_basis(run.state, synthetic, 0)
    stretch = state[natural_gradient.BASIS].norm(dim=0)
    assert stretch[0] > 5 * stretch[-1]

    teacher = SHARED.start(0)
    target = prior_logits(synthetic) + SHARED(teacher, synthetic)
    before = kl_divergence(
        target, prior_logits(synthetic) + SHARED(state[state_keys.WEIGHTS], synthetic), 1
    ).mean()
    tuned, loss = gkd.distil(state, teacher, synthetic, progress=1)
    assert loss < before and not tuned.equal(state[state_keys.WEIGHTS])


def test_the_switches_take_their_components_out(commuters, catalog_frame):
    frames = {name: commuters(name, 8) for name in ("a", "b")}
    settings = {"stgan": False, "pkd": False, "rounds": 1}
    run = simulate("poi", frames, public=catalog_frame, settings=settings)
    assert not any("generator" in name or "gkd" in name for name in run.state)
    assert run.fits["a"].metrics["distillation_weight"] == 0 and not run.models["a"].generator


def test_alone_reads_one_silo_and_pooled_all(commuters, catalog_frame):
    frames = {name: commuters(name, 5) for name in ("a", "b")}
    for method, users in (("alone", 5), ("pooled", 10)):
        run = simulate("poi", frames, public=catalog_frame, method=method, settings={"stgan": False})
        assert len(run.models["a"].feature_store.users) == users and "shared" not in run.fits["a"].scores


def test_a_fit_stops_looking_for_examples_after_so_many_check_ins(run, model, monkeypatch):
    table = next(iter(run.tables.values()))
    monkeypatch.setattr(data_splits, "MAX_QUERIES", 1)
    cases = data_splits.prepare(table, model.feature_store, np.random.default_rng(0)).cases
    assert 1 <= len(set(table.user[cases.row])) <= 2 < len(table.users)
