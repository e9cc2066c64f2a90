"""A federation on loopback, set up and run through the very commands that operators use."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

from fedkg.errors import FedkgError

COORDINATOR = ""
"""The coordinator's name among the silos' names, which are never empty."""


class Process(Protocol):
    """As much of `subprocess.Popen` as a federation uses."""

    @property
    def returncode(self) -> int | None: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...

    def communicate(self) -> tuple[str, str]: ...

    def send_signal(self, number: int, /) -> None: ...

    def kill(self) -> None: ...


class LocalFederation:
    """Stops every process that it started when its `with` block ends, for whatever reason."""

    def __init__(self, folder: Path, *, threads: int = 1) -> None:
        self.folder = folder
        self.services: dict[str, Process] = {}
        self.metrics: dict[str, str] = {}
        self.fingerprints: dict[str, str] = {}
        self._started: list[Process] = []
        self._ports: set[int] = set()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FEDKG_")}
        self.environment = inherited | {"OMP_NUM_THREADS": str(threads), "FEDKG_WAIT_S": "120"}
        self.address = self.free_address()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Their state is safe at any moment, and a gentler signal would wait for the step under way.
        for process in self._started:
            process.kill()
        for process in self._started:
            process.wait()

    def free_address(self) -> str:
        while True:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                if (port := probe.getsockname()[1]) not in self._ports:
                    self._ports.add(port)
                    return f"127.0.0.1:{port}"

    def home(self, name: str) -> Path:
        return self.folder / "silos" / name if name else self.folder / "hub"

    def log(self, name: str) -> Path:
        return self.home(name) / "log.jsonl"

    def arguments(self, name: str, words: Iterable[object]) -> list[str]:
        return [*map(str, words), "--home", str(self.home(name))]

    def spawn(
        self, name: str, words: Iterable[object], *, output: int = subprocess.PIPE
    ) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "fedkg_cli", *self.arguments(name, words)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=self.environment, text=True
        )
        self._started.append(process)
        return process

    def begin_command(self, name: str, words: Iterable[object]) -> Process:
        return self.spawn(name, words)

    def run_all(self, commands: Sequence[tuple[str, Iterable[object]]]) -> list[str]:
        """Runs commands, a few side by side, and gives what each printed."""
        printed = []
        for first in range(0, len(commands), 8):
            for process in [self.begin_command(name, words) for name, words in commands[first : first + 8]]:
                output, errors = process.communicate()
                if process.returncode:
                    raise _failure(errors, process.returncode)
                printed.append(output)
        return printed

    def run(self, name: str, *words: object) -> str:
        return self.run_all([(name, words)])[0]

    def start(self, name: str) -> None:
        address = self.metrics.get(name) or self.metrics.setdefault(name, self.free_address())
        self.services[name] = self.launch(
            name, ["silo" if name else "coordinator", "run", "--metrics", address]
        )

    def launch(self, name: str, words: Iterable[object]) -> Process:
        with self.log(name).open("a") as log:
            return self.spawn(name, words, output=log.fileno())

    def stop(self, name: str, how: signal.Signals = signal.SIGTERM) -> int | None:
        process = self.services.pop(name)
        process.send_signal(how)
        return process.wait()

    def start_coordinator(self, *options: object) -> None:
        self.run(COORDINATOR, "coordinator", "init", "--address", self.address, *options)
        self.start(COORDINATOR)

    def enrol(self, silos: Mapping[str, Sequence[object]]) -> None:
        """Joins silos, each with its own options, and passes fingerprints between them directly."""
        files = {name: self.folder / f"{name}.invitation" for name in silos}
        self.run_all(
            [(COORDINATOR, ["admin", "invite", name, "--out", file]) for name, file in files.items()]
        )
        joined = self.run_all(
            [(name, ["silo", "join", files[name], *options]) for name, options in silos.items()]
        )
        self.fingerprints |= {name: entry.strip() for name, entry in zip(silos, joined, strict=True)}
        self.run_all([(name, ["silo", "trust", *self.fingerprints.values()]) for name in self.fingerprints])

    def check(self) -> None:
        """Raises if a service has ended, or if a job or a personal model has failed in it."""
        for name, process in self.services.items():
            who, text = name or "the coordinator", self.log(name).read_text(errors="replace")
            if (code := process.poll()) is not None:
                raise _failure(text or "it was killed", code, f"{who} stopped: ")
            for line in text.splitlines():
                with suppress(ValueError):
                    if (entry := json.loads(line))["event"].endswith("failed") and "exception" in entry:
                        raise _failure(entry["exception"], 1, f"{who}: {entry['event']}: ")


def _failure(output: str, code: int, prefix: str = "") -> FedkgError:
    error = FedkgError(prefix + output.strip().rpartition("\n")[2].removeprefix("error: "))
    error.exit_code = max(code, 1)
    return error
