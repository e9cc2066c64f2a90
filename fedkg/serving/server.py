"""Runs a server in one or more processes, which share one listening socket.

The processes are forked before any has a thread, a model or a database. Each then loads its own. They live
and die together, so that whatever supervises the first supervises all.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing import connection, get_context, parent_process
from pathlib import Path
from typing import Any

import uvicorn
from prometheus_client import Metric

from fedkg.errors import FedkgError, InputError
from fedkg.service import logs
from fedkg.service.metrics import AtScrape, new_registry
from fedkg.serving.access import read_token
from fedkg.serving.app import build_app
from fedkg.serving.latency import Latency
from fedkg.serving.source import Source
from fedkg.task.base import Task
from fedkg.transport.address import host_and_port

# After a signal: for requests under way, which a caller might never finish sending, and for a worker.
_DRAIN_S, _GRACE_S = 5, 10


@dataclass(frozen=True)
class Served:
    task: Task
    source: Source
    metrics: Callable[[], Iterable[Metric]] = tuple


def serve(load: Callable[[bool], Served], address: str, token_file: Path, workers: int) -> None:
    """Until a signal comes. `load` runs once in each process, and is told whether that is the first."""
    token, listener, latency, first = read_token(token_file), _listen(address), Latency(workers), os.getpid()
    if workers > 1:
        # Before torch loads. Each process has a core, and their threads would only contend.
        os.environ.setdefault("OMP_NUM_THREADS", "1")

    def server_for(served: Served) -> uvicorn.Server:
        registry = new_registry(first)
        registry.register(AtScrape(served.metrics))
        app = build_app(served.task, served.source, token, registry, latency)
        # Left to choose, uvicorn takes httptools where that is installed, which has no limit on headers.
        protocols: dict[str, Any] = {"http": "h11", "ws": "none"}
        server = uvicorn.Server(
            uvicorn.Config(
                app, log_config=None, access_log=False, timeout_graceful_shutdown=_DRAIN_S, **protocols
            )
        )
        # Once it has stopped, uvicorn raises the signal again, which would end the process as killed.
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, server.handle_exit)
        return server

    def work(number: int) -> None:
        latency.worker, parent = number, parent_process()
        assert parent
        _when_any_ends([parent.sentinel], lambda: os._exit(1))
        try:
            server_for(load(False)).run([listener])
        except (FedkgError, OSError, KeyboardInterrupt) as error:
            logs.warning("a worker stopped", cause=str(error))
            os._exit(1)
        os._exit(0)

    others = [get_context("fork").Process(target=work, args=[number]) for number in range(1, workers)]
    for process in others:
        process.start()
    try:
        server = server_for(load(True))
        logs.info("listening", url=f"http://{address}/docs", token_file=str(token_file), workers=workers)
        if others:
            _when_any_ends([each.sentinel for each in others], lambda: setattr(server, "should_exit", True))
        server.run([listener])
    finally:
        for process in others:
            process.terminate()
        for process in others:
            process.join(_GRACE_S)
            process.kill()
    # One that is still loading has no handler for the signal yet.
    if failed := {process.exitcode for process in others} - {0, -signal.SIGTERM, None}:
        raise FedkgError(f"a worker ended with code {failed.pop()}; if memory ran out, use fewer --workers")


def _listen(address: str) -> socket.socket:
    try:
        host, port = host_and_port(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (ValueError, OSError) as error:
        raise InputError(f"--listen: {error}") from None
    # asyncio sets this only on sockets that it made itself. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _when_any_ends(sentinels: Sequence[int], then: Callable[[], None]) -> None:
    def watch() -> None:
        connection.wait(sentinels)
        then()

    threading.Thread(target=watch, daemon=True).start()
