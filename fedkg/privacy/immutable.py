"""Makes what a stage prepared immutable, so that no unit can leave anything in it for the next."""

import copy
from collections.abc import Mapping
from datetime import date
from functools import cached_property
from inspect import getmembers
from types import MappingProxyType
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.spatial import KDTree

from fedkg.errors import RefusedError

# A query changes nothing in a KDTree.
_IMMUTABLE = (type(None), bool, int, float, str, bytes, date, np.generic, KDTree)


def frozen(value: Any) -> Any:
    """A copy that shares the arrays' memory, with every lazy property already computed."""
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, Mapping):
        return MappingProxyType({key: frozen(item) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(map(frozen, value))
    if not _is_frozen_record(value):
        raise RefusedError(
            f"a stage prepared a {type(value).__name__}, which one unit could change for the next; "
            "use arrays, scalars, tuples, mappings and frozen dataclasses"
        )
    for name, _ in getmembers(type(value), lambda member: isinstance(member, cached_property)):
        getattr(value, name)
    record = copy.copy(value)
    vars(record).update({name: frozen(item) for name, item in vars(value).items()})
    return record


def _is_frozen_record(value: object) -> bool:
    if isinstance(value, BaseModel):
        return value.model_config.get("frozen", False)
    # Its own class must say so: a plain subclass of a frozen dataclass accepts new attributes.
    options = vars(type(value)).get("__dataclass_params__")
    return bool(options and options.frozen and hasattr(value, "__dict__"))
