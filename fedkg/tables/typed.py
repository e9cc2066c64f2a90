"""Typed values (from frames, Parquet and workbooks) as text, and Arrow's arrays in NumPy and Python.

A value is spelt in the same way whatever type its column has, since other rows can decide that type.
"""

import datetime
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedkg.errors import InputError


# `pa.scalar` and `to_numpy` import pandas if it is installed, which takes longer than reading a small table.
def scalar(text: str) -> pa.Scalar:
    return text_array([text])[0]


def text_array(texts: Iterable[str]) -> pa.Array:
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = pa.py_buffer(np.cumsum([0, *map(len, encoded)], dtype=np.int64))
    return pa.LargeStringArray.from_buffers(len(encoded), offsets, pa.py_buffer(b"".join(encoded)))


def as_numpy(array: pa.Array) -> NDArray[Any]:
    return as_numpy(array.cast("uint8")).view(bool) if array.type == pa.bool_() else np.from_dlpack(array)


def decoded(texts: pa.Array) -> list[str]:
    """Parquet does not promise that its text is valid UTF-8."""
    return [each.decode(errors="replace") for each in texts.cast("large_binary").to_pylist()]


def spell(value: Any, decimal: str | None) -> str:
    if isinstance(value, float | np.floating):
        # One blank turns a frame's whole numbers into floats, and the id 7 must not become 7.0.
        return "" if value != value else str(value).removesuffix(".0").replace(".", decimal or ".")
    if isinstance(value, datetime.datetime) and value.microsecond == 999_999 and not value.tzinfo:
        # Workbooks store times as fractions of a day, which may fall just short of their second.
        value = min(value, datetime.datetime(9999, 1, 1)) + datetime.timedelta(microseconds=1)
    return str(value).lower() if isinstance(value, bool | np.bool_) else "" if value is None else str(value)


def as_text(column: pa.ChunkedArray, decimal: str | None) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_text(column.cast(kind.value_type), decimal)
    if pa.types.is_floating(kind) or pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        column = pa.chunked_array([[spell(each, decimal) for each in column.to_numpy()]], "large_string")
    elif pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp("s", kind.tz), safe=False)
    return pc.coalesce(column.cast("large_string", safe=False), scalar(""))


def join_cells(parts: Sequence[pa.ChunkedArray], joiner: str, decimal: str | None) -> pa.ChunkedArray:
    """Several columns as one, which is blank where any part is."""
    if len(parts) == 1:
        return parts[0]
    texts = [pc.ascii_trim(as_text(part, decimal), " ") for part in parts]
    blank = reduce(pc.or_, (pc.equal(text, scalar("")) for text in texts))
    return pc.if_else(blank, scalar(""), pc.binary_join_element_wise(*texts, scalar(joiner)))


def read_frame(frame: Any, decimal: str | None) -> pa.Table:
    """A pandas or Polars frame. Neither library is imported here."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(frame).__mro__} & {"pandas", "polars"}
    if not libraries or not hasattr(type(frame), "columns"):
        raise InputError(f"expected a path, or a pandas or Polars frame, not {type(frame).__name__}")
    if "polars" in libraries:
        return frame.lazy().collect().to_arrow()
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = [
        column if column.dtype.kind != "O" or column.dtype == "string" else _spelt(column, decimal)
        for _, column in frame.items()
    ]
    return pa.table([pa.array(each) for each in columns], names=[str(name) for name in frame.columns])


def _spelt(column: Any, decimal: str | None) -> list[bytes | None]:
    cells = zip(column, column.isna(), strict=True)
    return [None if blank else spell(value, decimal).encode(errors="replace") for value, blank in cells]
