"""Runs a page's console blocks as written, with a folder for each machine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from federations import wait_for, write_town
from monitoring.web import fetch

SILOS = "north", "south", "west"


def page(name):
    return (Path(__file__).parents[1] / "docs" / name).read_text()


def lines(text):
    return [line for block in re.findall(r"```console\n(.*?)```", text, re.S) for line in block.splitlines()]


class Machines(ExitStack):
    """Only the example addresses and fingerprints are replaced."""

    def __init__(self, folder, federation):
        super().__init__()
        self.folder, self.federation = folder, federation
        self.background, self.printed = {}, []
        self.installed = {}
        """By machine: variables that select another release than this one, until `pip install`."""
        self.real = {
            "localhost:8443": federation.address.replace("127.0.0.1", "localhost"),
            "hub.example.org:8443": federation.free_address(),
        }
        data = write_town(folder / "town", SILOS)
        for machine in "hub", "new-hub", "office", *SILOS:
            (folder / machine).mkdir()
        shutil.copy(data / "catalog.csv", folder / "hub")
        for name in SILOS:
            shutil.copy(data / f"silos/{name}.csv", folder / name / "check-ins.csv")

    def run(self, *typed):
        """Gives what the last command printed."""
        for line in typed:
            if "$ " not in line:
                self.real[line.partition("=")[2]] = self.printed[-1].strip().partition("=")[2]
                continue
            for example, value in self.real.items():
                line = line.replace(example, value)
            machine, _, command = line.partition("$ ")
            self._run(machine, shlex.split(command))
        return self.printed[-1]

    def _run(self, machine, words):
        here = self.folder / machine
        match words:
            case ["kill", "%1;", "wait"]:
                # A service that is still loading has no signal handler yet.
                wait_for(lambda: fetch(self.federation.metrics[machine], "/metrics"), pause=0.5)
                self.background[machine].terminate()
                assert self.background[machine].wait() == 0
            case ["pip", "install", *_]:
                del self.installed[machine]
            case ["scp", *files, target]:
                for file in files:
                    shutil.copy(here / file.removeprefix("~/"), self.folder / target.removesuffix(":"))
            case ["rm", file]:
                (here / file).unlink()
            case ["fedkg", *arguments]:
                for invitation in self.folder.glob(f"hub/{machine}.invitation"):
                    shutil.move(invitation, here / invitation.name)
                self._fedkg(machine, [sys.executable, "-m", "fedkg_cli", *arguments])
            case _:
                raise AssertionError(f"cannot run {words}")

    def _fedkg(self, machine, words):
        metrics = self.federation.metrics.setdefault(machine, self.federation.free_address())
        own = {"FEDKG_HOME": str(self.folder / machine / ".fedkg"), "FEDKG_METRICS": metrics}
        environment = os.environ | {"FEDKG_WAIT_S": "120"} | own | self.installed.get(machine, {})
        where = {"cwd": self.folder / machine, "env": environment, "stdin": subprocess.DEVNULL}
        if words[-1] == "&":
            self.background[machine] = self.enter_context(subprocess.Popen(words[:-1], **where))
            self.callback(self.background[machine].kill)
        else:
            done = subprocess.run(words, capture_output=True, text=True, timeout=300, **where)
            assert done.returncode == 0, (machine, words, done.stdout, done.stderr)
            self.printed.append(done.stdout)
