"""`silo serve`: the personal model over HTTP. Its answers are as sensitive as the silo's data."""

import codecs
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from cryptography.hazmat.primitives.constant_time import bytes_eq
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Histogram, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from fedkg.errors import InputError, RefusedError
from fedkg.service import logs
from fedkg.service.metrics import new_registry
from fedkg.storage.files import locked, write_private
from fedkg.task.base import Task
from fedkg.task.registry import get_task, load
from fedkg.transport.address import host_and_port
from fedkg_silo import datasets
from fedkg_silo.home import Home
from fedkg_silo.versions import Versions

_LARGEST_BODY = 8 << 20
_SHORTEST_TOKEN = 16
_LOOK_AGAIN_S = 0.5


@dataclass(frozen=True)
class _Loaded:
    version: int
    model: Any
    table: Any


class ModelInUse:
    """A request takes one whole model, and a new one is swapped in only when it is ready."""

    def __init__(self, home: Home, dataset: str) -> None:
        self._home, self._versions = home, Versions(home, dataset)
        self._loaded: _Loaded | None = None
        self._tried = 0
        self._look()

    def get(self) -> _Loaded:
        loaded = self._loaded
        if loaded is None or loaded.version < self._versions.dataset.oldest_clean_version:
            raise HTTPException(503, "there is no model yet, or it is being rebuilt after `silo forget`")
        return loaded

    def _look(self) -> None:
        dataset = self._versions.dataset
        if dataset.version != self._tried and dataset.version >= dataset.oldest_clean_version:
            self._tried = dataset.version
            model = load(self._versions.path(dataset.version))
            self._loaded = _Loaded(dataset.version, model, datasets.read(self._home, dataset, strict=False))
            logs.info("serving", dataset=dataset.name, version=dataset.version)

    def follow(self) -> None:
        while True:
            time.sleep(_LOOK_AGAIN_S)
            try:
                self._look()
            except Exception:
                logs.exception("the new model cannot be loaded, so the last one goes on serving")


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


def build_app(task: Task, in_use: ModelInUse, token: bytes) -> FastAPI:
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

    def answer(request: Any, response: Response) -> Any:
        loaded = in_use.get()
        response.headers["Model-Version"] = str(loaded.version)
        with seconds.time():
            return serving.answer(loaded.model, loaded.table, request)

    answer.__annotations__ |= {"request": serving.request, "return": serving.response}
    app.post(serving.route)(answer)

    @app.get("/health")
    def health() -> dict[str, int]:
        return {"version": in_use.get().version}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for kind in InputError, RequestValidationError:
        app.exception_handler(kind)(_bad_request)
    return app


def _bad_request(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Without the input, which may hold NaN and so cannot be written as JSON.
        detail = "; ".join(
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:10]
        )
        return JSONResponse({"detail": detail}, 422)
    return JSONResponse({"detail": str(error)}, 422)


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
    in_use = ModelInUse(home, dataset.name)
    threading.Thread(target=in_use.follow, daemon=True).start()
    app = build_app(get_task(dataset.task), in_use, token)
    logs.info("listening", url=f"http://{address}/openapi.json", token_file=str(token_file))
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])
