"""Runs the operator's guides as written."""

import json
from collections import Counter

import pytest

from federations import wait_for
from fedkg.transport.credentials import Credentials
from guides import SILOS, Machines, lines, page
from released import environment_of

pytestmark = pytest.mark.operations

GUIDE = page("operating.md")


def test_a_first_job_takes_three_commands_a_silo_and_three_and_the_invitations_for_the_admin():
    first = Counter(line.partition("$ ")[0] for line in lines(GUIDE.partition("## Jobs")[0]) if "$ " in line)
    assert first == dict.fromkeys(SILOS, 3) | {"hub": 3 + len(SILOS)}


@pytest.mark.parametrize("edition", ["current", "released"])
def test_every_command_in_the_guide_succeeds(tmp_path, federation, request, edition):
    guide = (
        GUIDE
        if edition == "current"
        else (request.getfixturevalue(edition) / "docs/operating.md").read_text()
    )
    with Machines(tmp_path, federation) as machines:
        jobs = machines.run(*lines(guide))
        assert "finished" in jobs and "cancelled" in jobs
        # The revoked silo's agent stopped with the exit code for a refusal; the others outlived the restore.
        assert [machines.background[name].poll() for name in SILOS] == [None, None, 3]
    secrets = [path for path in tmp_path.glob("*/.fedkg/*/*") if path.suffix in (".key", ".json", ".sqlite")]
    assert len(secrets) > 10 and not any(path.stat().st_mode & 0o077 for path in secrets)


def test_every_command_for_upgrading_moving_and_rotating_succeeds(tmp_path, federation, released):
    """`tests/formats/test_upgrade.py` has the jobs, ledgers and models across an upgrade."""
    *setting_up, _submit = lines((released / "docs/operating.md").read_text().partition("## Jobs")[0])
    with Machines(tmp_path, federation) as machines:

        def all_connected(machine):
            members = json.loads(machines.run(f"{machine}$ fedkg admin silos --json"))
            return [member["connected"] for member in members[:3]] == [True] * 3

        machines.installed = dict.fromkeys(["hub", "office", *SILOS], environment_of(released))
        machines.run(*setting_up, "hub$ fedkg admin invite office --role admin")
        machines.run("office$ fedkg admin join office.invitation")
        wait_for(lambda: all_connected("hub"), pause=2)

        machines.run(*lines(page("upgrading.md")))

        status = "new-hub$ fedkg coordinator status --json"
        wait_for(lambda: not json.loads(machines.run(status))["rotating"], pause=2)
        wait_for(lambda: all_connected("office"), pause=2)
    held = [Credentials.read(path) for path in tmp_path.glob("*/.fedkg/*/credentials.json")]
    assert [each.address for each in held] == [machines.real["hub.example.org:8443"]] * 4
