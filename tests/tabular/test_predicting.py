import csv
import io
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest

import fedkg
from fedkg.errors import InputError
from fedkg.reports.page import render
from fedkg.task.registry import get_task
from fedkg.task.tabular import report, serving
from fedkg.tasks.tabular.task import TabularSettings

FEDKG = [sys.executable, "-m", "fedkg_cli"]


def test_a_silos_own_column_improves_on_the_shared_model_and_shows_in_the_report(run):
    assert run.scores["north"]["personal"] > run.scores["north"]["shared"] + 0.01
    effects = report.column_effects(run.tables["north"], run.models["north"])
    assert effects["north_score"] > 0.04 and max(effects.values()) < 1
    page = render(run)
    assert all(text in page for text in ("north_score", "The shared model", "Calibration"))


def test_the_command_python_and_http_agree_row_for_row_without_loading_torch(run, north, tmp_path):
    model, rows = run.models["north"], north.drop(columns="left")[:40][::-1]
    rows.iloc[3, 0], rows.iloc[4, 1:], rows.iloc[5, 4] = None, None, "unheard of"
    model.save(tmp_path / "model")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    command = [sys.executable, "-X", "importtime", *FEDKG[1:], "predict", "model", "--rows", "rows.csv"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    printed, wanted = list(csv.DictReader(io.StringIO(done.stdout))), model.predict(rows)
    assert [row["unit_id"] for row in printed] == rows["unit_id"].fillna("").tolist()
    assert [float(row["prediction"]) for row in printed] == pytest.approx(wanted.prediction, abs=1e-6)
    assert " torch\n" not in done.stderr and wanted.to_polars().shape == wanted.to_pandas().shape == (40, 2)
    request = serving.Request.parse(f'{{"rows": {rows.to_json(orient="records")}}}')
    answered = serving.answer(model, None, request).predictions
    assert [each.prediction for each in answered] == pytest.approx(wanted.prediction, abs=1e-6)


def test_a_missing_column_or_a_word_for_a_number_is_named(run, north):
    model, row = run.models["north"], north[:1]
    for bad, cause in (row.drop(columns="north_score"), "north_score"), (row.assign(tenure="long"), "'long'"):
        with pytest.raises(InputError, match=cause):
            model.predict(bad)
        with pytest.raises(InputError, match=cause):
            serving.answer(model, None, serving.Request.parse(f'{{"rows": {bad.to_json(orient="records")}}}'))


@pytest.mark.parametrize("method", ["alone", "pooled", "fedavg", "published"])
def test_each_baseline_names_classes_and_gives_their_probabilities(method):
    rng = np.random.default_rng(0)
    size = rng.uniform(0, 3, 600).round(2)
    frame = pd.DataFrame({"Größe": size, "label": np.array(["S", "M", "=L"])[size.astype(int) % 3]})
    silos, settings = (
        {"a": frame[:300], "b": frame[300:]},
        {"objective": "multiclass", "classes": ["S", "M", "=L"]},
    )
    run = fedkg.simulate("tabular", silos, method=method, settings=settings)
    result = run.models["a"].predict(frame[300:])
    assert (result.prediction == frame["label"][300:]).mean() > 0.9
    assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-6)
    assert result.to_csv().startswith("prediction,probability_S,probability_M,probability_=L\n")
    assert "Log loss" in render(run)


def test_splitting_keeps_every_row_and_each_user_whole(demo, north, tmp_path):
    words = "split", "tabular", demo[0] / "silos/north.csv", "--out", tmp_path, "--by", "dirichlet"
    subprocess.run([*FEDKG, *words], check=True, capture_output=True)
    parts = [pd.read_csv(file) for file in tmp_path.glob("silos/*.csv")]
    assert len(parts) == 5 and sum(part["unit_id"].nunique() for part in parts) == north["unit_id"].nunique()
    assert sorted(pd.concat(parts).to_csv(index=False).split()) == sorted(north.to_csv(index=False).split())


def test_forgetting_a_user_leaves_none_of_their_cells():
    table = get_task("tabular").read(pd.DataFrame({"unit_id": ["a", "b"], "note": ["secret", "plain"]}))
    left = get_task("tabular").without(table, "a".__eq__)
    assert left.unit.words.tolist() == ["b"] and left.columns["note"].words.tolist() == ["plain"]


def test_the_demo_trains_over_the_network(tmp_path):
    done = subprocess.run([*FEDKG, "demo", "tabular", "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "AUC" in done.stdout and "All of this data is synthetic." in done.stdout
    card = fedkg.load(tmp_path / "models/north").card
    assert card.scores["shared"] > 0.8 and card.guarantee.epsilon == pytest.approx(4, abs=0.01)


def test_the_manuals_examples_work(run_manual):
    names, blocks = run_manual("tabular.md")
    answered = serving.answer(names["run"].models["north"], None, serving.Request.parse(blocks["json"]))
    assert 0 < answered.predictions[0].prediction < 1
    assert TabularSettings.parse(tomllib.loads(blocks["toml"])).shared[2].buckets == 64
