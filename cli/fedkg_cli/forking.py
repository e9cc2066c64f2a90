"""A local federation whose commands are forked from one process, which has imported their libraries.

Importing torch takes longer than most commands and than a small job. Each command is still a process of its
own, which starts with no key, table or connection. gRPC survives the fork because nothing has used it yet.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from multiprocessing import forkserver, resource_tracker, set_forkserver_preload
from multiprocessing.context import ForkServerProcess
from pathlib import Path

from fedkg_cli.federation import LocalFederation, Process

_PRELOADED = (
    "fedkg_cli.forking",
    "fedkg_cli.main",
    "fedkg_silo.agent",
    "fedkg_silo.ranks",
    "fedkg_coordinator.server",
    "fedkg.tables.source",
)


def start_fork_server(modules: Iterable[str] = (), *, threads: int = 1) -> None:
    """It imports in the background. Libraries read their number of threads then."""
    set_forkserver_preload([*_PRELOADED, *modules])
    before = dict(os.environ)
    _replace_environment(before | {"OMP_NUM_THREADS": str(threads)})
    try:
        forkserver.ensure_running()
    finally:
        _replace_environment(before)


@contextmanager
def fork_server(modules: Iterable[str], *, threads: int) -> Iterator[None]:
    start_fork_server(modules, threads=threads)
    try:
        yield
    finally:
        # Otherwise both would outlive this process for a moment.
        forkserver._forkserver._stop()  # type: ignore[attr-defined]
        resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]


def _replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


class _Command(ForkServerProcess):
    def __init__(
        self,
        words: Sequence[str],
        environment: Mapping[str, str],
        outputs: Sequence[Path],
        prepare: Callable[[], object] | None,
    ) -> None:
        super().__init__()
        self._words, self._environment, self._outputs, self._prepare = words, environment, outputs, prepare

    def run(self) -> None:
        from fedkg_cli.main import main

        gc.freeze()
        _replace_environment(self._environment)
        for descriptor, path in enumerate(self._outputs, 1):
            with path.open("a") as file:
                os.dup2(file.fileno(), descriptor)
        if self._prepare:
            self._prepare()
        sys.argv = ["fedkg", *self._words]
        try:
            main()
        except SystemExit as stop:
            code = stop.code
        else:
            code = 0
        # As Python does at exit, which closes the databases.
        gc.collect()
        sys.exit(code)

    @property
    def returncode(self) -> int | None:
        return self.exitcode

    def poll(self) -> int | None:
        return self.exitcode

    def send_signal(self, number: int, /) -> None:
        if self.pid and self.exitcode is None:
            os.kill(self.pid, number)

    def wait(self, timeout: float | None = None) -> int | None:
        self.join(timeout)
        return self.exitcode

    def communicate(self) -> tuple[str, str]:
        self.join()
        printed, errors = (path.read_text("utf-8", "replace") for path in self._outputs)
        return printed, errors


class ForkingFederation(LocalFederation):
    """Call `start_fork_server` first."""

    def begin_command(self, name: str, words: Iterable[object]) -> Process:
        scratch = Path(tempfile.mkdtemp(dir=self._scratch.name))
        return self.fork(name, words, [scratch / "printed", scratch / "errors"])

    def launch(self, name: str, words: Iterable[object]) -> Process:
        return self.fork(name, words, [self.log(name)] * 2)

    def fork(
        self,
        name: str,
        words: Iterable[object],
        outputs: Sequence[Path],
        prepare: Callable[[], object] | None = None,
    ) -> Process:
        """`outputs` take standard output and error. `prepare` is called in the new process."""
        for path in outputs:
            path.touch()
        command = _Command(self.arguments(name, words), self.environment, outputs, prepare)
        command.start()
        self._started.append(command)
        return command

    @cached_property
    def _scratch(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(prefix="fedkg-")

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._scratch.cleanup()
