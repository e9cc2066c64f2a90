"""Logs for the services: one JSON object a line, or plain lines on a terminal."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if not sys.stderr.isatty():
            line = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
            return json.dumps(line | fields, default=str)
        details = "".join(f" {name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return f"{time} {record.levelname.lower():7} {record.getMessage()}{details}"


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    # Opacus sets up the root logger as it loads.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("fedkg").setLevel(logging.INFO)


def info(event: str, **fields: Any) -> None:
    logging.getLogger("fedkg").info(event, extra={"fields": fields})


def warning(event: str, **fields: Any) -> None:
    logging.getLogger("fedkg").warning(event, extra={"fields": fields})


def exception(event: str, **fields: Any) -> None:
    logging.getLogger("fedkg").exception(event, extra={"fields": fields})
