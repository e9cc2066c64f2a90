"""Private federated learning across organisations: `simulate` trains, and `load` opens a model."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkg.errors import FedkgError
    from fedkg.simulation import simulate
    from fedkg.tables.options import ReadOptions
    from fedkg.task.registry import load

__all__ = ["FedkgError", "ReadOptions", "load", "simulate"]

_HOMES = {
    "FedkgError": "errors",
    "ReadOptions": "tables.options",
    "load": "task.registry",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that commands which need no torch do not load it.
    if name not in _HOMES:
        raise AttributeError(f"module 'fedkg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedkg.{_HOMES[name]}"), name)
