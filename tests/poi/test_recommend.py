import io
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import fedkg
from fedkg.errors import InputError
from fedkg.tasks.poi.config import PlaceSettings
from fedkg.tasks.poi.data.tables import read
from fedkg.tasks.poi.personal import fitting
from fedkg.tasks.poi.personal.answering import Questions
from fedkg.tasks.poi.personal.candidate_filter import CandidateFilter
from fedkg_cli.main import make_app

MORNING, EVENING = "2024-01-09T08:30:00Z", "2024-01-09T20:30:00Z"
REQUESTS = {
    "user_id": ["east-1", "nobody", "east-0", "east-1"],
    "timestamp": [EVENING, MORNING, MORNING, MORNING],
}


def test_the_hour_decides_which_place_comes_first(model, frames):
    frame = frames["east"]
    for timestamp, kind in ((MORNING, "cafe"), (EVENING, "bar")):
        favourites = frame[frame.category == kind].groupby("user_id").poi_id.agg(lambda ids: ids.mode()[0])
        requests = pd.DataFrame({"user_id": favourites.index, "timestamp": timestamp})
        answers = model.recommend(frame, requests, 1).columns(reasons=True)
        assert (favourites == answers["poi_id"]).mean() > 0.85
        assert pd.Series(answers["reason"]).mode()[0] == "usual at this hour"


@pytest.mark.parametrize("k", [1, 10, 150])
def test_every_request_gets_k_distinct_places_best_first(model, frames, k):
    for answer in model.recommend(frames["east"], pd.DataFrame(REQUESTS), k).places:
        scores = [place.score for place in answer]
        assert len({place.poi_id for place in answer}) == len(answer) == k
        assert scores == sorted(scores, reverse=True) and 0 < sum(scores) < 1.001


@pytest.mark.parametrize("position", [{}, {"latitude": 48.04, "longitude": 2.06}])
@pytest.mark.parametrize("filters", [{}, {"new_only": True}, {"categories": ["BAR"]}])
def test_neither_a_score_nor_the_order_depends_on_k(model, frames, position, filters):
    requests = pd.DataFrame(REQUESTS | position)
    one, some, every = (model.recommend(frames["east"], requests, k, **filters).places for k in (1, 20, 150))
    assert one == [places[:1] for places in every] and some == [places[:20] for places in every]
    assert [sum(place.score for place in places) for places in every] == pytest.approx([1] * 4, abs=1e-4)


@pytest.mark.parametrize("new_only", [False, True])
def test_a_batch_of_users_gets_what_each_request_gets_alone(model, frames, new_only):
    table = read(pd.concat([frames["east"], frames["north"].head(400).assign(user_id="long")]))
    rows = np.random.default_rng(0).permutation(len(table))[:300]
    asked = [Questions.at_rows(table, some) for some in (rows, *rows[:40, None])]
    together, *alone = (
        model.answer(table, each, 5, CandidateFilter(new_only=new_only)).by_request() for each in asked
    )
    for among, (single,) in zip(together, alone, strict=False):
        assert [place.score for place in among] == pytest.approx([place.score for place in single], rel=1e-3)


def test_new_only_leaves_out_places_visited_before_the_part_of_the_history_that_is_read(model, frames):
    times = pd.date_range("2023-01-01", periods=400, freq="h", tz="UTC")
    history = pd.DataFrame({"user_id": "u", "poi_id": ["000", "001"] + ["010"] * 398, "timestamp": times})
    requests = pd.DataFrame({"user_id": "u", "timestamp": [times[1], times[399]]})
    early, late = model.recommend(history, requests, 150, new_only=True).places
    everything = set(model.catalog.ids)
    assert everything - {place.poi_id for place in early} == {"000"}
    assert everything - {place.poi_id for place in late} == {"000", "001", "010"}


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"radius_km": float("nan")}, "over 0 km"),
        ({"radius_km": 1}, "'nobody' has neither"),
        ({"categories": []}, "empty"),
        ({"categories": "zoo"}, "'zoo'"),
    ],
)
def test_a_bad_filter_names_its_fault(model, frames, filters, cause):
    with pytest.raises(InputError, match=cause):
        model.recommend(frames["east"], pd.DataFrame(REQUESTS), **filters)


def test_a_changed_id_finds_its_history_and_unknown_users_are_counted(model, frames, caplog):
    history = frames["east"].replace({"user_id": {"east-1": "7"}})
    requests = pd.DataFrame({"user_id": ["7", "7.0", "007", "nobody"], "timestamp": MORNING})
    result = model.recommend(history, requests, 3)
    said = [[(each.poi_id, each.reason, each.new) for each in places] for places in result.places]
    assert said[0] == said[1] == said[2] != said[3]
    # Matrix products in float32 round by a row's place in the batch.
    scores = np.array([[each.score for each in places] for places in result.places[:3]])
    np.testing.assert_allclose(scores[1:], scores[[0, 0]], rtol=1e-5)
    assert result.without_history == ("nobody",)
    assert "1 of 4 users had no history: 'nobody'" in caplog.text


def test_more_places_than_there_are_is_refused(model, frames):
    with pytest.raises(InputError, match="150 places"):
        model.recommend(frames["east"], pd.DataFrame(REQUESTS), 151)


def test_only_check_ins_strictly_before_the_request_count(model, frames, ask):
    own = frames["east"].query("user_id == 'east-2'")
    now = own.timestamp.iloc[8]
    assert ask(model, frames["east"], "east-2", now) == ask(model, own.head(8), "east-2", now)
    assert ask(model, own, "east-2", own.timestamp.iloc[0]) == ask(model, own, "nobody", now)


def test_a_user_with_no_history_gets_the_popular_places(model, frames, ask):
    assert {place.poi_id for place in ask(model, frames["east"], "nobody", MORNING, 3)} == {
        "000",
        "001",
        "002",
    }


def test_a_moved_model_answers_the_same_from_pandas_polars_and_files(model, run, frames, out, tmp_path):
    moved = fedkg.load(shutil.copytree(out / "models/east", tmp_path / "moved"))
    frames["east"].to_csv(tmp_path / "history.csv", index=False)
    expected = model.recommend(frames["east"], pd.DataFrame(REQUESTS)).columns()
    assert expected["user_id"][::10] == REQUESTS["user_id"]
    for history in (tmp_path / "history.csv", pl.DataFrame(frames["east"].to_dict("list"))):
        assert moved.recommend(history, pl.DataFrame(REQUESTS)).columns() == expected
    assert moved.validation == model.validation and moved.generator.keys() == model.generator.keys()


def test_a_silo_with_its_own_ids_and_places_is_answered_in_them(run, frames, ask):
    context = replace(run.context, settings=PlaceSettings(stgan=False))
    common = frames["east"]
    renamed = common.assign(poi_id="own-" + common.poi_id)
    usual, own = (fitting.fit(read(frame), context, run.state, None).model for frame in (common, renamed))
    for user in ("east-0", "east-1", "nobody"):
        expected = [place.poi_id for place in ask(usual, common, user, MORNING)]
        visited = [f"own-{each}" if each in set(common.poi_id) else each for each in expected]
        assert [place.poi_id for place in ask(own, renamed, user, MORNING)] == visited

    # One landmark is not in the catalogue, and another stands on the same spot as the third.
    renamed.loc[renamed.poi_id == "own-000", "latitude"] = 48.085
    twin = common.loc[common.poi_id == "002", ["latitude", "longitude"]].iloc[0]
    renamed.loc[renamed.poi_id == "own-001", ["latitude", "longitude"]] = twin.tolist()
    further = fitting.fit(read(renamed), context, run.state, None).model
    everything = [place.poi_id for place in ask(further, renamed, "nobody", MORNING, 152)]
    assert len(set(everything)) == 152 and {"own-000", "own-001", "own-002"} <= set(everything[:20])


def test_a_place_that_only_the_history_has_can_be_recommended(model, frames, ask):
    history = frames["east"].query("user_id == 'east-0'").copy()
    cafe = ask(model, history, "east-0", MORNING)[0].poi_id
    history.loc[history.poi_id == cafe, ["poi_id", "latitude"]] = ["unlisted", 48.085]
    assert ask(model, history, "east-0", MORNING)[0].poi_id == "unlisted"


def test_the_command_prints_csv(model, frames, out, tmp_path):
    frames["east"].to_csv(tmp_path / "history.csv", index=False)
    pd.DataFrame(REQUESTS).to_csv(tmp_path / "requests.csv", index=False)
    files = ["--history", tmp_path / "history.csv", "--requests", tmp_path / "requests.csv"]
    done = CliRunner().invoke(make_app(), list(map(str, ["recommend", out / "models/east", *files, "-k", 3])))
    printed = pd.read_csv(io.StringIO(done.stdout), dtype={"poi_id": str}).to_dict("list")
    assert printed == model.recommend(frames["east"], pd.DataFrame(REQUESTS), 3).columns()


def test_the_command_takes_filters_and_each_requests_position(run, frames, catalog_frame, out, tmp_path):
    frames["east"].to_csv(tmp_path / "history.csv", index=False)
    visited = frames["east"].query("user_id == 'east-0'").poi_id
    bars = catalog_frame[(catalog_frame.category == "bar") & ~catalog_frame.poi_id.isin(visited)].head(2)
    asked = pd.concat([bars, catalog_frame[catalog_frame.poi_id.isin(visited)]])[["latitude", "longitude"]]
    asked.assign(user_id="east-0", timestamp=MORNING).to_csv(tmp_path / "requests.csv", index=False)
    files = ["--history", tmp_path / "history.csv", "--requests", tmp_path / "requests.csv"]
    filters = ["--new-only", "--radius-km", 0.001, "--category", "bar", "--category", "Cafe"]
    done = CliRunner().invoke(
        make_app(), list(map(str, ["recommend", out / "models/east", *files, *filters]))
    )
    assert pd.read_csv(io.StringIO(done.stdout), dtype=str).poi_id.tolist() == bars.poi_id.tolist()


@pytest.mark.parametrize("name", ["ranker.safetensors", "places.safetensors", "places.json", "catalog.bin"])
@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_a_damaged_model_is_refused_in_one_line(run, out, tmp_path, name, harm):
    file = shutil.copytree(out / "models/east", tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:100])
    if harm == "missing":
        file.unlink()
    with pytest.raises(InputError, match=name.split(".")[0]):
        fedkg.load(file.parent)


def test_frames_and_csv_have_reasons_and_times_in_utc(model, frames, tmp_path):
    requests = pd.DataFrame({"user_id": ["east-0"], "timestamp": ["2024-01-09T09:30:00+01:00"]})
    result = model.recommend(frames["east"], requests, 2)
    columns = result.columns(reasons=True)
    assert columns["timestamp"] == ["2024-01-09T09:30:00+01:00"] * 2 and "reason" not in result.columns()
    expected = columns | {"timestamp": [datetime(2024, 1, 9, 8, 30, tzinfo=UTC)] * 2}
    assert result.to_pandas().to_dict("list") == result.to_polars().to_dict(as_series=False) == expected
    result.to_csv(str(tmp_path / "places.csv"))
    assert (tmp_path / "places.csv").read_text() == result.to_csv()
    assert pd.read_csv(tmp_path / "places.csv", dtype={"poi_id": str}).to_dict("list") == columns
    assert repr(result) == "<Recommendations: 2 rows of user_id, timestamp, rank, poi_id, score, reason>"


def test_no_requests_give_an_empty_table_of_the_usual_types(model, frames):
    full, empty = (model.recommend(frames["east"], pd.DataFrame(REQUESTS).head(rows)) for rows in (1, 0))
    assert empty.columns() == {name: [] for name in full.columns()}
    assert empty.to_polars().schema == full.to_polars().schema
    typed = ["timestamp", "rank", "score"]
    assert empty.to_pandas().dtypes[typed].equals(full.to_pandas().dtypes[typed])
    assert empty.to_csv() == "user_id,timestamp,rank,poi_id,score,reason\n"


def test_a_model_saved_under_a_string_loads_and_answers_the_same(model, frames, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m")
    loaded = fedkg.load("m")
    assert isinstance(loaded, fedkg.PlaceModel) and loaded.card == model.card
    before, after = (each.recommend(frames["east"], pd.DataFrame(REQUESTS)) for each in (model, loaded))
    assert isinstance(after, fedkg.Result) and after.places == before.places


def test_answering_with_an_ordinary_model_imports_neither_torch_nor_a_baseline(run, frames, out, tmp_path):
    frames["east"].to_csv(file := tmp_path / "history.csv", index=False)
    code = (
        "import sys, fedkg; fedkg.load(sys.argv[1]).recommend(sys.argv[2], sys.argv[2]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code, out / "models/east", file], text=True)
    assert (
        "poi.personal.ranker" in modules and "poi.baselines" not in modules and "torch" not in modules.split()
    )
