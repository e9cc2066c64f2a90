"""The routes. `openapi.py` describes them, and the tests hold every response to that description."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from fedkg.errors import InputError
from fedkg.serving.access import Guard, error_response
from fedkg.serving.batching import Batcher
from fedkg.serving.latency import Latency
from fedkg.serving.openapi import VERSION_HEADER, batch_types, describe
from fedkg.serving.source import Loaded, Source, Unavailable
from fedkg.task.base import Endpoint, Task

_MAX_FAULTS = 12
_CELL_TYPES = ("float", "bool", "str", "constrained-str")
Answers = Sequence[BaseModel]


def build_app(
    task: Task, source: Source, token: bytes, registry: CollectorRegistry, latency: Latency
) -> Starlette:
    endpoint = task.endpoint()
    batch_request, batch_response = batch_types(endpoint.request, endpoint.response)
    registry.register(latency)

    def singles(requests: Sequence[Any]) -> list[Response]:
        version, answers = _consistently(source, lambda loaded: _answer(endpoint, loaded, requests))
        return [_respond(version, answer) for answer in answers]

    def batch(body: bytes) -> Response:
        requests = _parse(batch_request, body).requests
        with latency.timing():
            version, answers = _consistently(source, lambda loaded: _answer_batch(endpoint, loaded, requests))
            return _respond(version, batch_response(responses=answers))

    batcher = Batcher(singles)

    async def post_one(request: Request) -> Response:
        parsed = _parse(endpoint.request, await request.body())
        with latency.timing():
            if endpoint.answer_many:
                return await batcher.submit(parsed)
            return (await run_in_threadpool(singles, [parsed]))[0]

    async def post_batch(request: Request) -> Response:
        return await run_in_threadpool(batch, await request.body())

    def health(_: Request) -> Response:
        loaded = source.get()
        if isinstance(loaded.table_error, Unavailable):
            raise loaded.table_error
        return JSONResponse({"version": loaded.version})

    def openapi(_: Request) -> Response:
        try:
            return JSONResponse(describe(task, source.get().model))
        except Unavailable:
            return JSONResponse(describe(task, None))

    @cache
    def docs() -> str:
        from fedkg.serving.docs import docs_page

        return docs_page(describe(task, None))

    app = Starlette(
        routes=[
            Route(endpoint.route, post_one, methods=["POST"]),
            Route(f"{endpoint.route}/batch", post_batch, methods=["POST"]),
            Route("/health", health),
            Route("/metrics", lambda _: Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)),
            Route("/openapi.json", openapi),
            Route("/docs", lambda _: HTMLResponse(docs(), headers={"X-Frame-Options": "DENY"})),
            # Relative, so that it works under a proxy's prefix.
            Route("/", lambda _: RedirectResponse("docs")),
        ],
        middleware=[Middleware(Guard, token=token)],
        exception_handlers=dict.fromkeys(
            (InputError, Unavailable, HTTPException, ClientDisconnect, Exception), _failure
        ),
    )
    # A redirect would name plain HTTP and this host, whatever proxy the caller and the token came through.
    app.router.redirect_slashes = False
    return app


def _parse(kind: type[BaseModel], body: bytes) -> Any:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        causes: dict[tuple[str | int, ...], list[str]] = {}
        for fault in error.errors(include_input=False, include_url=False)[:_MAX_FAULTS]:
            place, cause = fault["loc"], fault["msg"].removeprefix("Value error, ")
            # pydantic reports a cell once for each type that it might have had, and names that type last.
            if (
                len(place) > 2
                and place[-1] in _CELL_TYPES
                and fault["type"] not in ("missing", "extra_forbidden")
            ):
                place = place[:-1]
            causes.setdefault(place, []).append(cause)
        lines = (f"{'.'.join(map(str, ('body', *place)))}: {_either(each)}" for place, each in causes.items())
        raise InputError("; ".join(lines)) from None


def _either(causes: Sequence[str]) -> str:
    return ", or ".join([causes[0], *(each.removeprefix("Input should be ") for each in causes[1:])])


def _consistently(source: Source, work: Callable[[Loaded], Answers]) -> tuple[int, Answers]:
    while True:
        answers = work(loaded := source.get())
        # Otherwise a unit was forgotten, or the model swapped, while the answers were worked out.
        if source.get().model is loaded.model:
            return loaded.version, answers


def _answer(endpoint: Endpoint, loaded: Loaded, requests: Sequence[Any]) -> Answers:
    if loaded.table_error and any(map(endpoint.reads_table, requests)):
        raise loaded.table_error
    if endpoint.answer_many:
        return endpoint.answer_many(loaded.model, loaded.table, requests)
    return [endpoint.answer(loaded.model, loaded.table, request) for request in requests]


def _answer_batch(endpoint: Endpoint, loaded: Loaded, requests: Sequence[Any]) -> Answers:
    try:
        return _answer(endpoint, loaded, requests)
    except InputError:
        for number, request in enumerate(requests):
            try:
                _answer(endpoint, loaded, [request])
            except InputError as error:
                raise InputError(f"requests.{number}: {error}") from None
        raise


def _respond(version: int, answer: BaseModel) -> Response:
    return Response(answer.model_dump_json(), 200, {VERSION_HEADER: str(version)}, "application/json")


async def _failure(_: Request, error: Exception) -> Response:
    match error:
        case InputError():
            return error_response(422, str(error))
        case ClientDisconnect():
            return error_response(422, "the body ended early")
        case Unavailable():
            return error_response(503, str(error))
        case HTTPException():
            return error_response(error.status_code, f"{error.detail}; see /docs", dict(error.headers or {}))
    return error_response(500, "the server failed; see its log")
