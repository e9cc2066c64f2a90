"""Turns a failure into one line and an exit code."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedkg.errors import FedkgError, InputError, RefusedError
from fedkg_cli.display import note, printable
from fedkg_crypto.errors import SecurityError


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
        return
    except FedkgError as error:
        message, code = str(error), error.exit_code
    except SecurityError as error:
        message, code = str(error), RefusedError.exit_code
    except MemoryError:
        message, code = "this process ran out of memory; see Sizing in docs/speed.md", FedkgError.exit_code
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        code = InputError.exit_code
    note(f"error: {printable(message)}")
    sys.exit(code)


@contextmanager
def then_exit_at_once() -> Iterator[None]:
    """A thread that is inside torch aborts Python's own shutdown. A service's state is safe at any moment."""
    code = 0
    try:
        with explained():
            yield
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else 1
    sys.stdout.flush()
    os._exit(code)
