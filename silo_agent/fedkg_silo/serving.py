"""`silo serve`: the personal model over HTTP. Its answers are as sensitive as the silo's data."""

import codecs
import secrets
import signal
import socket
import threading
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from cryptography.hazmat.primitives.constant_time import bytes_eq
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Histogram, Metric, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from fedkg.errors import InputError, RefusedError
from fedkg.service import logs
from fedkg.service.metrics import AtScrape, gauge, new_registry
from fedkg.storage.files import locked, write_private
from fedkg.task.base import Task
from fedkg.task.registry import get_task
from fedkg.transport.address import host_and_port
from fedkg_silo.home import Home
from fedkg_silo.in_use import InUse, Unavailable
from fedkg_silo.upkeep_metrics import upkeep_metrics

_LARGEST_BODY = 8 << 20
_SHORTEST_TOKEN = 16
_NO_DATA = "the silo's own histories are unavailable because its file was rejected; see the server's log"


class _Guard:
    """Checks a request before its body is read."""

    def __init__(self, app: ASGIApp, token: bytes) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        handle = JSONResponse({"detail": refusal[1]}, refusal[0]) if refusal else self._app
        await handle(scope, receive, send)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        if request.scope["path"] != "/health":
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not bytes_eq(token.encode("latin-1"), self._token):
                return 401, "send the header Authorization: Bearer TOKEN"
        if "transfer-encoding" in request.headers:
            return 411, "send a Content-Length"
        if int(request.headers.get("content-length", 0)) > _LARGEST_BODY:
            return 413, f"a request may be up to {_LARGEST_BODY >> 20} MiB"
        return None


def build_app(task: Task, in_use: InUse, token: bytes, *collectors: AtScrape) -> FastAPI:
    # The interactive pages would load scripts from outside the firewall.
    app = FastAPI(title=f"fedkg {task.name}", version=version("fedkg"), docs_url=None, redoc_url=None)
    app.add_middleware(_Guard, token=token)
    registry, serving = new_registry(), task.endpoint()
    seconds = Histogram(
        "fedkg_serve_request_duration_seconds",
        "Time to answer a request.",
        buckets=[0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5],
        registry=registry,
    )

    for collector in collectors:
        registry.register(collector)

    def answer(request: Any, response: Response) -> Any:
        with seconds.time():
            while True:
                loaded = in_use.get()
                if loaded.table is None and serving.reads_table(request):
                    raise Unavailable(_NO_DATA)
                found = serving.answer(loaded.model, loaded.table, request)
                # Otherwise a unit was forgotten, or the model swapped, while the answer was worked out.
                if in_use.get().model is loaded.model:
                    response.headers["Model-Version"] = str(loaded.version)
                    return found

    answer.__annotations__ |= {"request": serving.request, "return": serving.response}
    app.post(serving.route)(answer)

    @app.get("/health")
    def health() -> dict[str, int]:
        loaded = in_use.get()
        if loaded.table is None:
            raise Unavailable(_NO_DATA)
        return {"version": loaded.version}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for kind in InputError, RequestValidationError:
        app.exception_handler(kind)(_bad_request)
    app.exception_handler(Unavailable)(lambda _, error: JSONResponse({"detail": str(error)}, 503))
    return app


def _bad_request(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Without the input, which may hold NaN and so cannot be written as JSON.
        detail = "; ".join(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:10]
        )
        return JSONResponse({"detail": detail}, 422)
    return JSONResponse({"detail": str(error)}, 422)


def _state(home: Home, name: str, in_use: InUse) -> Iterator[Metric]:
    meaning = "1 while the new model or data cannot be loaded."
    parts = [([name, part], float(part in in_use.failing)) for part in ("model", "data")]
    yield gauge("fedkg_serve_swap_failing", meaning, ["dataset", "part"], parts)
    yield from upkeep_metrics(home, (d for d in home.registry.now().datasets.values() if d.name == name))


def _own_token_file(home: Home) -> Path:
    """Made at first start. Loopback needs a token too, since every account on the machine can reach it."""
    # Servers for several data sets may start together.
    with locked(home.token_path.with_suffix(".lock")):
        if not home.token_path.exists():
            write_private(home.token_path, secrets.token_urlsafe(32))
    return home.token_path


def _read_token(path: Path) -> bytes:
    token = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
    if len(token) < _SHORTEST_TOKEN:
        raise RefusedError(f"the token in {path} must have at least {_SHORTEST_TOKEN} characters")
    return token


def run(home: Home, name: str | None, address: str, token_file: Path | None) -> None:
    try:
        host, port = host_and_port(address)
    except ValueError as error:
        raise InputError(f"--listen: {error}") from None
    dataset = home.registry.now().dataset(name)
    token_file = token_file or _own_token_file(home)
    token = _read_token(token_file)
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # asyncio sets this only on sockets that it made itself. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_use = InUse(home, dataset.name)
    for work in in_use.follow, in_use.refit_after_erasures:
        threading.Thread(target=work, daemon=True).start()
    state = AtScrape(lambda: _state(home, dataset.name, in_use))
    app = build_app(get_task(dataset.task), in_use, token, state)
    logs.info("listening", url=f"http://{address}/openapi.json", token_file=str(token_file))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
    # Once it has stopped, uvicorn raises the signal again, which by default would end the process as killed.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, server.handle_exit)
    server.run([listener])
