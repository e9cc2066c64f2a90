"""When a service tries work of its own again, and when it starts a refit for erasures."""

import time

_QUIET_S, _MAX_WAIT_S = 3.0, 60.0


class Backoff:
    """Exponential. A failure is forgiven at once when the inputs of the work change."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._inputs: object = None
        self._pause_s = self._retry_at = 0.0

    def allows(self, inputs: object) -> bool:
        if inputs != self._inputs:
            self._inputs = inputs
            self.succeeded()
        return time.monotonic() >= self._retry_at

    def failed(self) -> None:
        self._pause_s = min(max(2 * self._pause_s, self._first_s), self._longest_s)
        self._retry_at = time.monotonic() + self._pause_s

    def succeeded(self) -> None:
        self._pause_s = self._retry_at = 0.0


class Debounce:
    """Lets a burst of changes end before work starts, so that they share it, but waits only so long."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._first: float | None = None
        self._last = 0.0

    def is_settled(self, value: object) -> bool:
        now = time.monotonic()
        if value != self._value:
            self._value, self._first, self._last = value, self._first or now, now
        if self._first and now < min(self._last + _QUIET_S, self._first + _MAX_WAIT_S):
            return False
        self._first = None
        return True


def refit_backoff() -> Backoff:
    return Backoff(60, 3600)
