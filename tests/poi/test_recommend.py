import io
import shutil
from dataclasses import replace

import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

from fedkg import load
from fedkg.errors import InputError
from fedkg.tasks.poi import config as spec
from fedkg.tasks.poi.data import tables as data
from fedkg.tasks.poi.personal import fitting as personal
from fedkg_cli.main import make_app

MORNING, EVENING = "2024-01-09T08:30:00Z", "2024-01-09T20:30:00Z"
REQUESTS = {
    "user_id": ["east-1", "nobody", "east-0", "east-1"],
    "timestamp": [EVENING, MORNING, MORNING, MORNING],
}


def test_the_hour_decides_which_haunt_comes_first(model, frames):
    frame = frames["east"]
    for timestamp, kind in ((MORNING, "cafe"), (EVENING, "bar")):
        haunts = frame[frame.category == kind].groupby("user_id").poi_id.agg(lambda ids: ids.mode()[0])
        requests = pd.DataFrame({"user_id": haunts.index, "timestamp": timestamp})
        answers = model.recommend(frame, requests, 1).columns(reasons=True)
        assert (haunts == answers["poi_id"]).mean() > 0.85
        assert pd.Series(answers["reason"]).mode()[0] == "usual at this hour"


@pytest.mark.parametrize("k", [1, 10, 150])
def test_every_request_gets_k_distinct_places_best_first(model, frames, k):
    for answer in model.recommend(frames["east"], pd.DataFrame(REQUESTS), k).places:
        scores = [place.score for place in answer]
        assert len({place.poi_id for place in answer}) == len(answer) == k
        assert scores == sorted(scores, reverse=True) and 0 < sum(scores) < 1.001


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
    moved = load(shutil.copytree(out / "models/east", tmp_path / "moved"))
    frames["east"].to_csv(tmp_path / "history.csv", index=False)
    expected = model.recommend(frames["east"], pd.DataFrame(REQUESTS)).columns()
    assert expected["user_id"][::10] == REQUESTS["user_id"]
    for history in (tmp_path / "history.csv", pl.DataFrame(frames["east"].to_dict("list"))):
        assert moved.recommend(history, pl.DataFrame(REQUESTS)).columns() == expected
    assert moved.validation == model.validation and moved.generator.keys() == model.generator.keys()


def test_a_silo_with_its_own_ids_and_places_is_answered_in_them(run, frames, ask):
    context = replace(run.context, settings=spec.Settings(stgan=False))
    common = frames["east"]
    renamed = common.assign(poi_id="own-" + common.poi_id)
    usual, own = (
        personal.fit(data.read(frame), context, run.state, None).model for frame in (common, renamed)
    )
    for user in ("east-0", "east-1", "nobody"):
        expected = [place.poi_id for place in ask(usual, common, user, MORNING)]
        visited = [f"own-{each}" if each in set(common.poi_id) else each for each in expected]
        assert [place.poi_id for place in ask(own, renamed, user, MORNING)] == visited

    # One landmark is not in the catalogue, and another stands on the same spot as the third.
    renamed.loc[renamed.poi_id == "own-000", "latitude"] = 48.085
    twin = common.loc[common.poi_id == "002", ["latitude", "longitude"]].iloc[0]
    renamed.loc[renamed.poi_id == "own-001", ["latitude", "longitude"]] = twin.tolist()
    further = personal.fit(data.read(renamed), context, run.state, None).model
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


@pytest.mark.parametrize("name", ["ranker.safetensors", "places.safetensors", "places.json", "catalog.bin"])
@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_a_damaged_model_is_refused_in_one_line(run, out, tmp_path, name, harm):
    file = shutil.copytree(out / "models/east", tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:100])
    if harm == "missing":
        file.unlink()
    with pytest.raises(InputError, match=name.split(".")[0]):
        load(file.parent)
