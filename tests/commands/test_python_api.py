"""The names that `import fedkg` gives."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import fedkg
from federations import write_town

REFERENCE = (Path(__file__).parents[2] / "docs/python.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fedkg.simulate("poi", write_town(tmp_path_factory.mktemp("town"), "ab"), method="alone")


def test_a_run_has_its_scores_a_report_and_a_short_repr(run, tmp_path):
    assert run.scores.keys() == {"a", "b"} and 0 <= run.scores["a"]["personal"] <= 1
    assert repr(run) == "<Simulation poi, alone, 2 silos, no privacy>"
    run.report(str(tmp_path / "report.html"))
    assert "Acc@1" in (tmp_path / "report.html").read_text()


def test_saving_replaces_a_model_but_never_other_files(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        run.models[name].save("m")
        assert fedkg.load("m").card == run.models[name].card
    with pytest.raises(fedkg.FedkgError, match="something other than a model"):
        run.models["a"].save(".")
    assert fedkg.load("m")


def test_every_exported_name_is_in_the_reference_and_every_parameter_is_documented():
    assert [name for name in fedkg.__all__ if getattr(fedkg, name).__name__ not in REFERENCE] == []
    models = fedkg.PlaceModel.recommend, fedkg.SalesModel.forecast, fedkg.Model.save
    for function in fedkg.simulate, fedkg.load, fedkg.Simulation.report, fedkg.Result.to_csv, *models:
        for name in inspect.signature(function).parameters.keys() - {"self"}:
            assert f"{name}:" in function.__doc__ and f"`{name}`" in REFERENCE, (function, name)


def test_describing_a_job_or_a_budget_loads_no_torch():
    program = (
        "import sys, fedkg.engine.spec, fedkg_silo.budget, fedkg_silo.joining; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
