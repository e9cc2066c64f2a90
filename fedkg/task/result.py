"""A model's answers as a table."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkg.tables.write import write_csv

if TYPE_CHECKING:
    import pandas
    import polars


class Result(ABC):
    @abstractmethod
    def columns(self) -> Mapping[str, Any]:
        """The table as a dictionary of columns, with dates as text, the way that they were given."""

    @abstractmethod
    def dates(self) -> Mapping[str, Any]:
        """The columns that hold dates or times, as `datetime64`. Times are in UTC."""

    def to_pandas(self) -> pandas.DataFrame:
        """The table as a pandas frame. Dates are `datetime64`, and times have the zone UTC."""
        import pandas

        frame = pandas.DataFrame({**self._table(), **self.dates()})
        return frame.assign(**{name: frame[name].dt.tz_localize("UTC") for name in self._time_columns()})

    def to_polars(self) -> polars.DataFrame:
        """The table as a Polars frame. Dates are `Date`, and times are `Datetime` in UTC."""
        import polars

        columns = {name: np.asarray(values) for name, values in {**self._table(), **self.dates()}.items()}
        # With no rows, Polars would have no values to infer the types from.
        types = {
            "O": polars.String,
            "U": polars.String,
            "i": polars.Int64,
            "f": polars.Float64,
            "M": polars.Date,
        }
        frame = polars.DataFrame(
            polars.Series(name, array.tolist(), None if len(array) else types.get(array.dtype.kind))
            for name, array in columns.items()
        )
        return frame.with_columns(
            polars.col(name).cast(polars.Datetime).dt.replace_time_zone("UTC")
            for name in self._time_columns()
        )

    def to_csv(self, path: str | Path | None = None) -> str | None:
        """Write the table in the command line's CSV format.

        Args:
            path: The file to write. Without it, the text is returned.
        """
        if path is not None:
            write_csv(self._table(), Path(path))
            return None
        text = io.StringIO()
        write_csv(self._table(), text)
        return text.getvalue()

    def _table(self) -> Mapping[str, Any]:
        """The columns of the frames and the CSV. Typed arrays keep their types in an empty table."""
        return self.columns()

    def _time_columns(self) -> list[str]:
        return [name for name, values in self.dates().items() if values.dtype != "datetime64[D]"]

    def __repr__(self) -> str:
        columns = self._table()
        return f"<{type(self).__name__}: {len(next(iter(columns.values()))):,} rows of {', '.join(columns)}>"
