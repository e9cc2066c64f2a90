"""The bearer token, and the checks that a request passes before its body is read."""

import codecs
import secrets
from pathlib import Path

from cryptography.hazmat.primitives.constant_time import bytes_eq
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedkg.errors import RefusedError
from fedkg.storage.files import locked, write_private

MAX_BODY_BYTES = 8 << 20
OPEN_PATHS = ("/", "/docs", "/health")
"""They show nothing of the silo's data, not even the names of its columns."""
_MIN_TOKEN_LENGTH = 16


def made_token_file(path: Path) -> Path:
    """Made at first start. Loopback needs a token too, since every account on the machine can reach it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Several servers may start together.
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            write_private(path, secrets.token_urlsafe(32))
    return path


def read_token(path: Path) -> bytes:
    token = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
    if len(token) < _MIN_TOKEN_LENGTH:
        raise RefusedError(f"the token in {path} must have at least {_MIN_TOKEN_LENGTH} characters")
    return token


def error_response(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    # A lone surrogate from a request cannot be written as UTF-8.
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status, headers)


class Guard:
    def __init__(self, app: ASGIApp, token: bytes) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        if request.scope["path"] not in OPEN_PATHS:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not bytes_eq(token.encode("latin-1"), self._token):
                challenge = {"WWW-Authenticate": "Bearer"}
                return error_response(401, "send the header Authorization: Bearer TOKEN", challenge)
        if "transfer-encoding" in request.headers:
            return error_response(411, "send a Content-Length")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return error_response(413, f"a request may be up to {MAX_BODY_BYTES >> 20} MiB")
        return None
