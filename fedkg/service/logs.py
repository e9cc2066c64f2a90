"""Logs for the services: one JSON object a line, or plain lines on a terminal."""

import io
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import UTC, datetime
from typing import Any


class _Formatter(logging.Formatter):
    def __init__(self, *, plain: bool) -> None:
        super().__init__()
        self._plain = plain

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if not self._plain:
            line = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
            return json.dumps(line | fields, default=str)
        details = "".join(f" {name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return f"{time} {record.levelname.lower():7} {record.getMessage()}{details}"


class _AsWarnings(io.TextIOBase):
    """Stands in for standard error, where `warnings`, dying threads and torch's own loggers write."""

    def write(self, text: str) -> int:
        if text.strip():
            warning("library output", text=text.strip())
        return len(text)


@contextmanager
def service_log() -> Iterator[None]:
    """Enter it before importing libraries, which may warn or set up logging as they load."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(plain=sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("fedkg").setLevel(logging.INFO)
    # A failure to log is reported on standard error, which would lead back here.
    logging.raiseExceptions = False
    with redirect_stderr(_AsWarnings()):
        yield


def info(event: str, **fields: Any) -> None:
    logging.getLogger("fedkg").info(event, extra={"fields": fields})


def warning(event: str, **fields: Any) -> None:
    logging.getLogger("fedkg").warning(event, extra={"fields": fields})


def exception(event: str, **fields: Any) -> None:
    logging.getLogger("fedkg").exception(event, extra={"fields": fields})
