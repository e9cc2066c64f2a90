"""Dynamic batching: requests that arrive while others are being answered go together next."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from starlette.concurrency import run_in_threadpool

T = TypeVar("T")
_MAX_TOGETHER = 64


class Batcher(Generic[T]):
    def __init__(self, work: Callable[[Sequence[Any]], Sequence[T]]) -> None:
        self._work = work
        self._waiting: list[tuple[Any, asyncio.Future[T | Exception]]] = []
        self._running: asyncio.Task[None] | None = None

    async def submit(self, request: Any) -> T:
        future: asyncio.Future[T | Exception] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._drain())
        if isinstance(result := await future, Exception):
            raise result
        return result

    async def _drain(self) -> None:
        while self._waiting:
            taken, self._waiting = self._waiting[:_MAX_TOGETHER], self._waiting[_MAX_TOGETHER:]
            results = await run_in_threadpool(self._results, [request for request, _ in taken])
            for (_, future), result in zip(taken, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _results(self, requests: Sequence[Any]) -> Sequence[T | Exception]:
        """One caller's bad request must neither fail the others nor have each answered alone."""
        try:
            return self._work(requests)
        except Exception as error:
            if not (half := len(requests) // 2):
                return [error]
        return [*self._results(requests[:half]), *self._results(requests[half:])]
