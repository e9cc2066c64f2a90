"""The clock that deadlines go by."""

import time

# Far longer than the time between two ticks of an event loop that is running.
_MAX_GAP_S = 1.0


class RunningClock:
    """Seconds for which the event loop has run, which it shows by calling `tick`.

    A coordinator that is stopped, blocked or suspended hears no silo, so that time counts against none.
    """

    def __init__(self) -> None:
        self._last_tick = 0.0, time.monotonic()

    def now(self) -> float:
        reading, at = self._last_tick
        return reading + min(time.monotonic() - at, _MAX_GAP_S)

    def tick(self) -> float:
        self._last_tick = (now := self.now()), time.monotonic()
        return now
