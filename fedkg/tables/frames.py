"""pandas and Polars frames. Neither library is imported unless the user's frame came from it.

Times with a zone become text, since DuckDB would keep only the instant and not the local clock.
"""

from pathlib import Path
from typing import Any

from fedkg.errors import InputError


def library_of(frame: Any) -> str:
    libraries = {kind.__module__.partition(".")[0] for kind in type(frame).__mro__} & {"pandas", "polars"}
    if not libraries or not hasattr(type(frame), "columns"):
        raise InputError(f"expected a path, or a pandas or Polars frame, not {type(frame).__name__}")
    return libraries.pop()


def plain_pandas(frame: Any) -> tuple[list[str], Any]:
    """The frame's column names, and its columns in types that DuckDB scans without loss."""
    import pandas as pd

    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = {}
    for position, (_, column) in enumerate(frame.items()):
        plain = column.dtype.kind in "biuf" or (column.dtype.kind == "M" and column.dt.tz is None)
        columns[f"c{position}"] = (column if plain else column.astype("string")).array
    if not columns:
        raise InputError("it has no columns")
    return [str(name) for name in frame.columns], pd.DataFrame(columns, copy=False)


def write_polars(frame: Any, parquet: Path) -> None:
    """DuckDB scans a Polars frame only with pyarrow, which Polars users need not have."""
    import polars
    import polars.selectors

    zoned = polars.selectors.datetime(time_zone="*").dt.to_string("%Y-%m-%dT%H:%M:%S%:z")
    try:
        frame.lazy().with_columns(zoned).collect().write_parquet(parquet, compression="uncompressed")
    except polars.exceptions.PolarsError as error:
        raise InputError(str(error)) from None
