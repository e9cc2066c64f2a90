"""pandas and Polars frames. Neither library is imported unless the user's frame came from it."""

from typing import Any

from fedkg.errors import InputError


def scannable(frame: Any) -> tuple[list[str], Any]:
    """A frame's column names, and its columns in a form that DuckDB scans without loss.

    Times with a zone become text, since DuckDB would keep only the instant and not the local clock.
    """
    libraries = {kind.__module__.partition(".")[0] for kind in type(frame).__mro__}
    if "pandas" in libraries and hasattr(frame, "columns"):
        return _from_pandas(frame)
    if "polars" in libraries and hasattr(frame, "lazy"):
        return _from_polars(frame.lazy().collect())
    raise InputError(f"expected a path, or a pandas or Polars frame, not {type(frame).__name__}")


def _from_pandas(frame: Any) -> tuple[list[str], Any]:
    import pandas as pd

    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = {}
    for position, (_, column) in enumerate(frame.items()):
        plain = column.dtype.kind in "biuf" or (column.dtype.kind == "M" and column.dt.tz is None)
        columns[f"c{position}"] = (column if plain else column.astype("string")).array
    return [str(name) for name in frame.columns], pd.DataFrame(columns or {"c0": []}, copy=False)


def _from_polars(frame: Any) -> tuple[list[str], Any]:
    import polars.selectors

    zoned = polars.selectors.datetime(time_zone="*")
    plain = frame.with_columns(zoned.dt.to_string("%Y-%m-%dT%H:%M:%S%:z"))
    return frame.columns, plain.rename({name: f"c{position}" for position, name in enumerate(frame.columns)})
