from types import SimpleNamespace

from fedkg.tables.options import ReadOptions
from fedkg.task.units import Units


def read(source, options=None, *, strict=True):
    return SimpleNamespace(options=ReadOptions())


def pack_public(source, options=None):
    return b""


def open_public(packed):
    return None


def units(table, context):
    return Units([], lambda number: {})
