"""The part of `data check` that is the same for every task."""

from collections.abc import Mapping
from typing import Any

from fedkg.tables.options import ReadOptions
from fedkg.tables.tally import Tally


def summary(options: ReadOptions, tally: Tally, noted: Mapping[str, int]) -> dict[str, Any]:
    return {
        "columns": options.columns,
        "ignored_columns": list(tally.ignored_columns),
        "format": options.model_dump(mode="json", exclude={"columns", "kinds"}, exclude_none=True),
        "set_aside": dict(tally.set_aside),
        "noted": dict(tally.noted) | {oddity: count for oddity, count in noted.items() if count},
    }
