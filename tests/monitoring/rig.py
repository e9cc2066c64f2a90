"""Runs the command lines of a deployment as plain processes, with its paths and addresses moved here."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from federations import Federation, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
BIN = Path(sys.executable).parent
PATH = os.pathsep.join([str(BIN), str(ROOT / ".tools/bin"), os.environ["PATH"]])


def program(name):
    found = shutil.which(name, path=PATH)
    assert found, f"{name} is missing: install the dev extra, and run .ci/install-tools"
    return found


def tool(name, *words, stdin="", env=None, succeeds=True):
    """What the program printed: its results if it must succeed, else its complaint."""
    done = subprocess.run(
        [program(name), *map(str, words)],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr


def moved(text, moves):
    """The text with each path or address replaced, in one pass and the longest first."""
    pattern = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    return re.sub(pattern, lambda found: str(moves[found[0]]), text)


class Rig(Federation):
    def moves_for(self, name, state):
        """Those that every kind of deployment needs. `state` is where it keeps FEDKG_HOME."""
        self.home(name).mkdir(parents=True, exist_ok=True)
        metrics = self.metrics.setdefault(name, self.free_address())
        listeners = {f"{host}:{port}": metrics for host in ("0.0.0.0", "127.0.0.1") for port in (9464, 9465)}
        return listeners | {"0.0.0.0:8443": self.address, state: self.home(name)}

    def execute(self, name, words, environment, moves):
        words = [moved(word, moves) for word in words]
        environment = {key: moved(value, moves) for key, value in environment.items()}
        for host in re.findall(r"([\w.-]+):\d{4,5}\b", " ".join([*words, *environment.values()])):
            assert host == "127.0.0.1", f"{words} would use {host}"
        self.home(name).mkdir(parents=True, exist_ok=True)
        with self.log(name).open("a") as log:
            process = subprocess.Popen(
                words,
                env=self.environment | environment | {"PATH": PATH},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def complete(self, name, *command):
        assert self.execute(name, *command).wait(300) == 0, self.log(name).read_text()

    def keep_running(self, name, *command):
        self.services[name] = self.execute(name, *command)

    def until(self, condition, what):
        """Asks seldom, to leave the cores to the services, and fails as soon as one of them does."""
        return wait_for(lambda: time.sleep(0.4) or self.check() or condition(), what, timeout=900)

    def until_trained(self, silos):
        def fitted(name):
            return self.silo(name).registry.now().datasets["poi"].fitted_job

        self.until(lambda: self.job(1).state == "finished", "the job")
        self.until(lambda: all(map(fitted, silos)), "the personal models")
