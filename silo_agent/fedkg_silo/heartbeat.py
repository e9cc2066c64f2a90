"""Signs of life: an empty call at a fixed cadence, for as long as the silo works on an answer."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fedkg.errors import FedkgError
from fedkg.transport.client import Client
from fedkg.transport.options import HEARTBEAT_S
from fedkg_proto import fedkg_pb2 as wire

_TIMEOUT_S = 10


class Heartbeat:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._working = threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._working.set()
        try:
            yield
        finally:
            self._working.clear()

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_S)
            if self._working.is_set():
                # The agent's next call reports a failure. ValueError: a renewal has just closed the channel.
                with suppress(FedkgError, ValueError):
                    self._client.call(self._client.stub.Heartbeat, wire.Empty(), timeout=_TIMEOUT_S)
