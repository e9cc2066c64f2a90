"""How the admin's commands reach the coordinator."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from fedkg.errors import InputError, UnreachableError

if TYPE_CHECKING:
    from fedkg.transport.client import Client

# A coordinator that has just been started takes a few seconds to listen.
_PATIENCE_S = "15"


def proxy() -> str | None:
    return os.environ.get("FEDKG_PROXY") or None


def connect(home: Path) -> "Client":
    from fedkg_coordinator import admin

    patience = os.environ.get("FEDKG_WAIT_S", _PATIENCE_S)
    if not patience.isdecimal():
        raise InputError(f"FEDKG_WAIT_S must be a whole number of seconds, not {patience!r}")
    end = time.monotonic() + int(patience)
    client = admin.connect(home / "admin", home / "coordinator", proxy=proxy())
    while True:
        try:
            client.keep_current()
            client.describe()
            return client
        except UnreachableError:
            if time.monotonic() > end:
                raise
            time.sleep(0.2)
