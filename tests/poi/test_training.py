from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import fedkg
from fedkg import simulate
from fedkg.engine.plan import lay_out
from fedkg.task.earlier import Earlier
from fedkg.task.registry import get_task
from fedkg.task.trial import Joined
from fedkg.tasks.poi.common import examples, place_profiles, state_keys
from fedkg.tasks.poi.common.candidate_sampling import top_candidates
from fedkg.tasks.poi.common.candidate_set import CANDIDATE_FEATURES, CandidateSet
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.discovery_set import top_discoveries
from fedkg.tasks.poi.common.history import History
from fedkg.tasks.poi.common.scorer import SHARED, SHARED_DISCOVERY, cross_entropy, kl_divergence, prior_logits
from fedkg.tasks.poi.common.user_features import USER_FEATURES
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.data.tables import pack_public, read, units
from fedkg.tasks.poi.personal import data_splits, discovery_training, fitting
from fedkg.tasks.poi.personal.answering import Questions
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg.tasks.poi.personal.collaborative_features import COLLABORATIVE_FEATURES
from fedkg.tasks.poi.personal.discovery_features import FEATURES
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.model import PlaceModel
from fedkg.tasks.poi.personal.ranker import PersonalRanker
from fedkg.tasks.poi.personal.windows import latest_windows
from fedkg.tasks.poi.shared import gkd, scorer_stages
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
    table, scale = (
        run.tables["west"],
        torch.randn(SHARED_DISCOVERY.size, generator=torch.Generator().manual_seed(0)),
    )
    landmarks = np.flatnonzero(
        table.first_visits & np.isin(table.place_ids[table.place], ["000", "001", "002"])
    )
    model = fitting.fit(table, plain, {**run.state, state_keys.DISCOVERY_WEIGHTS: 30 * scale}, None).model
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
    # The silo's mean context, which includes the user, is the centre of its profiles.
    assert seen[0]["suits_the_hour"] == pytest.approx(seen[1]["suits_the_hour"], abs=0.05)
    assert seen[1]["suits_the_hour"].std() > 0.2
    assert seen[1]["trend_of_days"].std() > 0.1
    assert seen[1]["trend_of_days"] == pytest.approx(seen[2]["trend_of_days"], abs=1e-4)


def exact_profiles(run, tables):
    """The state, had the profiles of these tables' users been released without noise."""
    stage = next(each for each in stages(PlaceSettings()) if each.name == "profiles")
    prepared, total = stage.prepare(run.context, run.state), np.zeros(place_profiles.SIZE)
    for unit in (unit for table in tables for unit in units(table, run.context)):
        if inputs := stage.encode(prepared, unit, None):
            assert np.linalg.norm(inputs["value"]) < 1 + 1e-6
            total[inputs["index"]] += inputs["value"]
    return {**run.state, state_keys.PROFILES: torch.from_numpy(total)}


def test_other_silos_profiles_are_what_is_left_of_the_release(run, catalog):
    """A silo that subtracts its own part is left with the others' exactly."""
    found = FeatureStore.of(run.tables["east"], catalog, exact_profiles(run, run.tables.values()), 0).profiles
    _, others, _ = place_profiles.released(exact_profiles(run, [run.tables["west"], run.tables["north"]]))
    sums = found.table[:-1, :-1] + found.table[:-1, -1:] * found.centre
    assert sums / found.shrinkage[:-1, None] == pytest.approx(others[:, :-1], abs=1e-3)
    # Cafes are visited at about 8:30, offices at 13:30 and bars at 20:30.
    contexts = place_profiles.context_of(np.array([[8.5, 13.5, 20.5]]), np.ones((1, 3)), np.ones((1, 3)))
    means = place_profiles.mean_contexts(found.at(found.place[None]))
    suited = place_profiles.log_lifts(contexts - found.centre, means, place_profiles.HOUR)[0].argmax(0)
    assert np.mean((suited == found.place % 3)[found.place > 2]) > 0.9


def test_the_shared_network_sees_no_users_own_visits_in_the_profiles(run):
    table, popular = run.tables["east"], place_profiles.popular_places(run.state)
    (unit, *_), index = units(table, run.context), run.models["east"].feature_store.place_index
    own = place_profiles.contribution(History.of_one(unit.rows, index.places), popular)
    popularity = run.state[state_keys.POPULARITY].numpy()
    # Only this user is in the release, so nothing is left without them.
    state = exact_profiles(run, [table.select(table.user == 0)])
    index = replace(index, profiles=place_profiles.Profiles.of(*place_profiles.released(state), popularity))
    rows = index.profiles.at(popular[None], own)[0]
    assert np.abs(rows[:, :-1] + rows[:, -1:] * index.profiles.centre).max() < 1e-5 < np.abs(own.values).max()
    counted, uncounted = (
        examples.discoveries_of_unit(unit.rows, index, 9, np.random.default_rng(0), counted=each).new
        for each in (True, False)
    )
    assert not counted.equal(uncounted)


@pytest.mark.parametrize("scale", [-1e10, 1e-3, 1e10])
def test_any_released_profiles_give_finite_scores(run, plain, scale):
    values = scale * torch.randn(place_profiles.SIZE, generator=torch.Generator().manual_seed(0)).clamp(-1, 1)
    state = {**run.state, state_keys.PROFILES: values, state_keys.PROFILES_DEVIATION: torch.tensor(0.0)}
    table = run.tables["east"].select(run.tables["east"].user < 5)
    model, rows = fitting.fit(table, plain, state, None).model, table.starts[1:] - 1
    for new_only in False, True:
        asked = Questions.at_rows(table, rows)
        scores = model.answer(table, asked, 10, CandidateFilter(new_only=new_only)).score
        assert len(scores) == 50 and ((scores > 0) & (scores <= 1)).all()


def test_the_shared_network_for_discovery_learns(run, model):
    rng, index = np.random.default_rng(0), model.feature_store.place_index
    parts = (
        examples.discoveries_of_unit(u.rows, index, 9, rng) for u in units(run.tables["east"], run.context)
    )
    found = examples.joined(list(filter(None, parts)))
    before, after = (
        cross_entropy(
            prior_logits(found) + SHARED_DISCOVERY(state[state_keys.DISCOVERY_WEIGHTS], found), found.label
        )
        for state in (initial_state(run.context, None), run.state)
    )
    assert after.mean() < before.mean() - 0.02


def test_no_model_of_the_trial_learns_from_or_is_chosen_on_its_check_ins(run, plain, monkeypatch):
    table, learnt, features = run.tables["north"], [], CandidateSet.features

    def watched(self):
        learnt.extend(zip(self._users[self.owner], self.queries.hours.take(self.choice.rows), strict=True))
        return features(self)

    monkeypatch.setattr(CandidateSet, "features", watched)
    monkeypatch.setattr(PlaceModel, "ranks", lambda _, __, rows, *___: np.ones(len(rows)))
    monkeypatch.setattr(data_splits, "RESERVED_USERS", 0.9)
    model = fitting.fit(table, plain, run.state, None).model
    rows = get_task("poi").trial(table, Joined(plain, run.state, model)).parts[0].truth
    asked = zip(
        model.feature_store.numbers_of(table.users[table.user[rows]]), table.time[rows] / 3600, strict=True
    )
    assert len(rows) > 40 and len(learnt) > len(table) / 2 and set(learnt).isdisjoint(asked)


@pytest.mark.parametrize(("users", "reserved"), [(20, 0), (40, 30), (200, pytest.approx(100, abs=20))])
def test_a_fit_reserves_enough_check_ins_or_none_and_keeps_some_to_validate_on(run, catalog, users, reserved):
    table = run.tables["west"].select(run.tables["west"].user < users)
    rows = data_splits.reserved_rows(table, FeatureStore.of(table, catalog, None, 0))
    assert len(rows) == reserved and set(rows) <= set(table.starts[1:] - 1)


def test_a_store_without_the_shared_track_is_that_of_a_fit_alone(run, model, catalog):
    found, alone = (
        model.feature_store.alone(),
        FeatureStore.of(run.tables["east"], catalog, None, run.context.seed),
    )
    assert found.counts.popularity.tolist() == alone.counts.popularity.tolist()
    assert found.counts.categories.tolist() == alone.counts.categories.tolist() and not len(
        found.profiles.place
    )


def test_a_local_stgan_gives_pkd_synthetic_check_ins_to_try(run, monkeypatch):
    given, train = [], fitting.pkd.train
    monkeypatch.setattr(
        fitting.pkd, "train", lambda *some, **more: given.append(some[3]) or train(*some, **more)
    )
    fitting.fit(
        run.tables["west"], replace(run.context, settings=PlaceSettings(local_stgan=True)), run.state, None
    )
    assert len(given[0]) > 100


def test_pkd_draws_discovery_towards_the_teacher_unless_held_out_visits_say_otherwise(run, model):
    splitter = data_splits.Splitter(run.tables["east"], model.feature_store, np.random.default_rng(0))
    training, held_out = splitter.first_visits()
    contrary = replace(model.ranker, discovery_blend=-3 * model.ranker.discovery_blend)

    def distance(held_out, teacher):
        networks, blend = discovery_training.train(training, held_out, None, teacher, 0)
        rankers = contrary, PersonalRanker(discovery=networks, discovery_blend=blend)
        return kl_divergence(*(training.scored_by(each.discovery_logits) for each in rankers)).mean()

    assert distance(None, contrary) < 0.9 * distance(None, None)
    assert distance(held_out, contrary) == distance(held_out, None)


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


def test_a_later_job_keeps_the_earlier_profiles_by_place_id(run, catalog_frame):
    """Its catalogue has lost the first place, and every one of its steps is lost."""
    catalog = Catalog.unpack(pack_public(catalog_frame[1:]))
    context = replace(run.context, settings=PlaceSettings(stgan=False), public=catalog)
    state = initial_state(context, Earlier(context=run.context, state=run.state, units=300, deviations={}))
    for step in lay_out(stages(context.settings)[:2]):
        state = step.stage.apply_update(context, step, state, None)
    before, after = (
        dict(zip(ids[place], rows.tolist(), strict=True))
        for ids, each in ((run.context.public.ids, run.state), (catalog.ids, state))
        for place, rows, _ in [place_profiles.released(each)]
    )
    kept = before.keys() & after.keys()
    assert (
        len(kept) > 50 and "001" in kept and all(after[name] == pytest.approx(before[name]) for name in kept)
    )


def test_lost_steps_leave_a_usable_state(plain):
    state = first = initial_state(plain, None)
    for step in lay_out(stages(plain.settings)):
        state = step.stage.apply_update(plain, step, state, None)
    assert all(state[name].shape == first[name].shape and state[name].isfinite().all() for name in first)


def test_the_basis_whitens_and_gkd_moves_towards_the_teacher(run):
    optimiser = scorer_stages.RECOMMENDER
    synthetic = scorer_stages.synthetic_examples(run.context, run.state)[optimiser]
    state = optimiser.with_basis(run.state, synthetic, 0)
    stretch = state[optimiser.basis].norm(dim=0)
    assert stretch[0] > 5 * stretch[-1]

    teacher = SHARED.start(0)
    target = prior_logits(synthetic) + SHARED(teacher, synthetic)
    before = kl_divergence(
        target, prior_logits(synthetic) + SHARED(state[state_keys.WEIGHTS], synthetic), 1
    ).mean()
    tuned, loss = gkd.distil(optimiser, state, teacher, synthetic, progress=1)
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
    cases = data_splits.Splitter(table, model.feature_store, np.random.default_rng(0)).all_visits().cases
    assert 1 <= len(set(table.user[cases.row])) <= 2 < len(table.users)
