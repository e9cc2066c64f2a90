"""Runs the operator's guide as written. Only the port and the example fingerprints are replaced."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from federations import write_town

pytestmark = pytest.mark.operations

GUIDE = (Path(__file__).parents[2] / "docs/operating.md").read_text()
SILOS = "north", "south", "west"


def lines(text):
    return [line for block in re.findall(r"```console\n(.*?)```", text, re.S) for line in block.splitlines()]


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
    data = write_town(tmp_path / "town", SILOS)
    for machine in "hub", "office", *SILOS:
        (tmp_path / machine).mkdir()
    shutil.copy(data / "catalog.csv", tmp_path / "hub")
    for name in SILOS:
        shutil.copy(data / f"silos/{name}.csv", tmp_path / name / "check-ins.csv")
    real = {"localhost:8443": federation.address.replace("127.0.0.1", "localhost")}
    background, printed = {}, []

    with ExitStack() as cleanup:
        for line in lines(guide):
            if "$ " not in line:
                real[line.partition("=")[2]] = printed[-1].strip().partition("=")[2]
                continue
            for example, value in real.items():
                line = line.replace(example, value)
            machine, _, command = line.partition("$ ")
            if command == "kill %1; wait":
                background[machine].terminate()
                assert background[machine].wait() == 0
                continue
            for invitation in tmp_path.glob(f"hub/{machine}.invitation"):
                shutil.move(invitation, tmp_path / machine / invitation.name)
            words = [sys.executable, "-m", "fedkg_cli", *shlex.split(command.removesuffix(" &"))[1:]]
            own = {
                "FEDKG_HOME": str(tmp_path / machine / ".fedkg"),
                "FEDKG_METRICS": federation.free_address(),
            }
            where = {"cwd": tmp_path / machine, "env": os.environ | {"FEDKG_WAIT_S": "120"} | own}
            if command.endswith(" &"):
                background[machine] = cleanup.enter_context(subprocess.Popen(words, **where))
                cleanup.callback(background[machine].kill)
            else:
                done = subprocess.run(words, capture_output=True, text=True, timeout=300, **where)
                assert done.returncode == 0, (line, done.stdout, done.stderr)
                printed.append(done.stdout)
        assert "finished" in printed[-1] and "cancelled" in printed[-1]
        # The revoked silo's agent stopped with the exit code for a refusal; the others outlived the restore.
        assert [background[name].poll() for name in SILOS] == [None, None, 3]
    secrets = [path for path in tmp_path.glob("*/.fedkg/*/*") if path.suffix in (".key", ".json", ".sqlite")]
    assert len(secrets) > 10 and not any(path.stat().st_mode & 0o077 for path in secrets)
