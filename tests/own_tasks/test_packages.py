"""Tasks as their authors ship them: wheels, installed into a folder of the test's own."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fedkg
from faults import import_first_from
from federations import wait_for, write_town
from fedkg.engine.planning import plan_job
from fedkg.errors import FedkgError, InputError, RefusedError
from fedkg.privacy.clipping import vector_size
from fedkg.tables.write import write_csv
from fedkg.task.registry import get_task, pinned_digest
from fedkg.task.source_digest import source_digest
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo.admission import admit
from fedkg_silo.datasets import examine
from fedkg_silo.refusal import Refusal

ROOT = Path(__file__).parents[2]
GUIDE = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/own-models.md").read_text(), re.S))
SMALL = "import fedkg\nclass Own(fedkg.TabularTask):\n    shared = {'age': fedkg.Number(0, 100)}\n"


def test_the_tabular_example_is_at_most_fifty_lines_with_its_packaging():
    files = [ROOT / "examples/churn/pyproject.toml", *ROOT.glob("examples/churn/**/*.py")]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 50


@pytest.mark.promises
def test_a_wheel_trains_through_real_agents_and_a_silo_with_other_code_is_named(
    install, site, federation, tmp_path
):
    install(ROOT / "examples/churn")
    get_task("churn").write_demo_data(data := tmp_path / "data")
    edited = shutil.copytree(site, tmp_path / "edited") / "fedkg_example_churn/__init__.py"
    edited.write_text(edited.read_text().replace("ReLU", "Tanh"))
    federation.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
    federation.faults["west"] = partial(import_first_from, tmp_path / "edited")
    federation.start_coordinator()
    names = "north", "east", "south", "west"
    federation.enrol({name: ["--task=churn", "--data", data / f"silos/{name}.csv"] for name in names})
    for name in names:
        federation.start(name)
    federation.admin("submit", "churn", "--least-cohort=3", "--rounds=3")
    federation.finish(1)
    wait_for(lambda: re.search("west.*another version of the task", federation.admin("jobs", 1)), timeout=30)
    assert not federation.silo("west").ledger.accounts()
    wait_for(lambda: federation.silo("north").registry.now().dataset("churn").version, "a personal model")
    card = fedkg.load(federation.home("north") / "silo/datasets/churn/models/1").card
    assert card.scores["shared"] > 0.75 and card.guarantee.epsilon == pytest.approx(4, abs=0.01)


@pytest.mark.promises
def test_the_coordinator_and_each_silo_refuse_an_unsound_task_before_any_budget_is_spent(
    register, federation, tmp_path
):
    name = register(SMALL + "    def loss(self, output, target): return output[:, 0] * len(output)\n")
    get_task(name).write_demo_data(data := tmp_path / "data")
    federation.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
    federation.start_coordinator()
    federation.enrol({"west": ["--task", name, "--data", data / "silos/west.csv"]})
    with pytest.raises(FedkgError, match=r"fails its check.*rest of the batch"):
        federation.admin("submit", name)
    shutil.rmtree(data)
    home, spec = federation.silo("west"), plan_job(get_task(name), [None] * 3, None, settings={}).spec
    with pytest.raises(Refusal, match="rest of the batch") as refusal:
        admit(home, spec.to_bytes())
    assert refusal.value.reason == wire.UNSOUND_TASK and not home.ledger.accounts()


def test_the_guide_leads_from_a_model_to_predictions(install, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("returns/returns_task").mkdir(parents=True)
    Path("returns/returns_task/__init__.py").write_text(GUIDE["python"])
    Path("returns/pyproject.toml").write_text(GUIDE["toml"])
    rng = np.random.default_rng(0)
    price, size = rng.uniform(0, 500, 900).round(2), rng.choice(["S", "M", "L"], 900)
    returned = price + 100 * (size == "S") + rng.normal(0, 50, 900) > 300
    write_csv({"price": price, "size": size, "returned": returned.astype(int)}, Path("orders.csv"))
    (*_, package), *commands = map(shlex.split, GUIDE["sh"].splitlines())
    install(package)
    *_, printed = [command(*words[1:]) for words in commands]
    predicted = np.array([float(row["prediction"]) for row in csv.DictReader(io.StringIO(printed))])
    assert np.mean((predicted > 0.5) == returned) > 0.8
    assert fedkg.load("run/models/silo-1").card.scores["shared"] > 0.85


def test_the_readme_shows_a_sound_task(register, command):
    [source] = re.findall(r"```python\n(.*?TabularTask.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert "no user affects another" in command("task", "check", register(source + "Own = Churn\n"))


@pytest.mark.parametrize("name", ["json", "2nd.Try-out"])
def test_a_new_task_builds_installs_and_passes_its_check(name, install, command, tmp_path):
    command("task", "new", name, "--out", tmp_path / "new")
    with pytest.raises(InputError, match="not an empty folder"):
        command("task", "new", name, "--out", tmp_path / "new")
    install(tmp_path / "new")
    assert "no user affects another" in command("task", "check", name)
    listed = {each["name"]: each for each in json.loads(command("task", "list", "--json"))}
    assert listed[name]["source"] == pinned_digest(name) and listed["poi"]["source"] is None


@pytest.mark.parametrize("name", ["poi", "../up", ""])
def test_a_new_task_needs_a_free_and_plain_name(name, command, tmp_path):
    with pytest.raises(InputError):
        command("task", "new", name, "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_broken_task_is_listed_with_its_fault(register, command):
    register("import no_such_module", "broken")
    assert re.search("broken .*No module named", command("task", "list"))


def test_the_digest_covers_a_packages_code_but_not_its_line_endings_or_stray_files(site):
    (package := site / "digested").mkdir()
    (package / "__init__.py").write_text(SMALL)
    (package / "layers.py").write_bytes(b"width = 1\n")
    task = __import__("digested").Own
    before = source_digest(task)
    (package / "layers.py").write_bytes(b"width = 1\r\n")
    (package / ".#layers.py").write_text("an editor's lock")
    assert source_digest(task) == before
    (package / "layers.py").write_bytes(b"width = 2\n")
    assert source_digest(task) != before


def test_a_job_pins_the_source_that_was_imported_and_a_finished_model_only_the_version(register, site):
    task = get_task(register(SMALL, "pinned"))
    spec = plan_job(task, [None] * 3, None, settings={}).spec
    (site / "task_pinned.py").write_text(SMALL + "# edited\n")
    spec.check_versions()
    get_task.cache_clear()
    for job in spec, spec.model_copy(update={"task_digest": None}):
        with pytest.raises(RefusedError, match="install the same package"):
            job.check_versions()
    spec.check_versions(finished=True)


def test_a_task_is_imported_only_by_commands_that_name_it(register, tmp_path):
    slow = "import sys; print('imported the task', file=sys.stderr)\n" + SMALL
    name = register(slow + "    setting_options = [fedkg.task.options.Option('depth', 'how deep', int)]\n")
    file = write_town(tmp_path / "data", "a") / "silos/a.csv"

    def run(*words):
        done = subprocess.run([sys.executable, "-m", "fedkg_cli", *words], capture_output=True, text=True)
        return done.stdout + done.stderr

    for *words, expected in (
        ["--help", "Commands"],
        ["admin", "submit", "poi", "--help", "--epsilon"],
        ["data", "check", "poi", file, "--timezone=UTC", "places"],
    ):
        assert expected in (printed := run(*words)) and "imported the task" not in printed
    assert "--depth" in run("simulate", name, "--help")
    assert examine(file, fedkg.ReadOptions(), task=None, name=None).task == "poi"
    assert f"task_{name}" not in sys.modules


def test_the_text_example_trains_a_head_and_sends_none_of_its_encoder(install, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("transformers")
    if "TICKETS_ENCODER" not in os.environ:
        pytest.skip("TICKETS_ENCODER does not name a folder with the encoder")
    install(ROOT / "examples/tickets")
    words = {
        "billing": ["I was charged twice for", "Please refund my payment for", "The invoice is wrong for"],
        "delivery": ["The courier never brought", "When will you ship", "I am still waiting to receive"],
        "repairs": ["Smoke is coming out of", "Can you fix", "A part snapped off"],
    }
    rng, silos = np.random.default_rng(0), {}
    for silo in "abc":
        teams, things = (
            rng.choice(list(words), 150),
            rng.choice(["my kettle", "the lamp", "our printer"], 150),
        )
        texts = [f"{rng.choice(words[team])} {thing}" for team, thing in zip(teams, things, strict=True)]
        silos[silo] = tmp_path / f"{silo}.csv"
        write_csv(
            {"unit_id": [f"{silo}{n}" for n in range(150)], "message": texts, "team": teams}, silos[silo]
        )
    run = fedkg.simulate("tickets", silos)
    write_csv(
        {"message": ["You billed my card the wrong amount", "My parcel has not arrived"]},
        tmp_path / "new.csv",
    )
    assert run.models["a"].predict(tmp_path / "new.csv").prediction.tolist() == ["billing", "delivery"]
    assert run.scores["a"]["shared"] < run.scores["a"]["constant"] / 4, "log loss"
    stage = get_task("tickets").stages(run.context.settings)[-1]
    assert vector_size(stage.query(run.context, run.state)) < 1200
    assert sum(tensor.numel() for name, tensor in run.state.items() if "coordinator" not in name) < 1200
