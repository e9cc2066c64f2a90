"""What followed the last release's manual still works, and its federations go on after an upgrade."""

import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import fedkg
from federations import COORDINATOR, QUICK, Federation, wait_for
from fedkg.task.registry import get_task
from fedkg_cli.federation import LocalFederation
from fedkg_cli.main import make_app
from fedkg_silo.versions import Versions
from released import environment_of

LIST_OPTIONS = """
import json, typer.main, fedkg_cli.main

def walk(command, words):
    yield words, [flag for each in command.params for flag in each.opts if flag.startswith("-")]
    for name, below in getattr(command, "commands", {}).items():
        yield from walk(below, [*words, name])

print(json.dumps(list(walk(typer.main.get_command(fedkg_cli.main.make_app()), []))))
"""


def test_every_released_command_keeps_its_options(released):
    listed = subprocess.check_output(
        [sys.executable, "-c", LIST_OPTIONS], env=os.environ | environment_of(released)
    )
    commands = json.loads(listed)
    assert len(commands) > 35
    for words, flags in commands:
        shown = CliRunner().invoke(make_app(*words[:1]), [*words, "--help"])
        assert shown.exit_code == 0 and set(flags) <= set(re.findall(r"--?[\w-]+", shown.stdout)), words


@pytest.mark.parametrize("page", ["places.md", "sales.md"])
def test_the_released_python_examples_run(released, run_manual, page):
    names, blocks = run_manual(released / "docs" / page)
    run, endpoint = names["run"], get_task(names["run"].task).endpoint()
    assert endpoint.answer(run.models["north"], run.tables["north"], endpoint.request.parse(blocks["json"]))


class Released(Federation):
    launch, begin_command = LocalFederation.launch, LocalFederation.begin_command


@pytest.mark.operations
def test_a_federation_upgraded_in_place_runs_its_next_job(released, tmp_path):
    with Released(tmp_path) as federation:
        current = dict(federation.environment)
        federation.environment |= environment_of(released)
        federation.set_up("abc")
        federation.admin(
            "submit", "poi", "--catalog", federation.data / "catalog.csv", "--rounds=1", "--watch", *QUICK
        )
        for name in "abc":
            wait_for(lambda name=name: federation.listed(name, "silo", "models"), pause=1)
        [before] = federation.listed("a", "silo", "budget")
        for name in (*"abc", COORDINATOR):
            assert federation.stop(name) == 0

        federation.environment = current
        for name in (COORDINATOR, *"abc"):
            federation.start(name)
        assert federation.listed("a", "silo", "budget")[0]["epsilon_spent"] == pytest.approx(
            before["epsilon_spent"]
        )
        job = federation.finish(federation.submit("--rounds=1", "--from=1", *QUICK))
        assert (job.number, job.steps_lost, len(job.attendance)) == (2, 0, 3)
        assert federation.listed("a", "silo", "budget")[0]["epsilon_spent"] > before["epsilon_spent"]
        federation.run("a", "silo", "refresh", "--force")
        versions = Versions(federation.silo("a"), "poi")
        first, newest = (fedkg.load(versions.path(number)) for number in (1, versions.usable()[-1]))
        assert newest.card.guarantee.epsilon > first.card.guarantee.epsilon
