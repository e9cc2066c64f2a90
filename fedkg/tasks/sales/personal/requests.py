"""Reads the two tables of a forecast, and squares them with each other and with the model's frequency."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.tasks.sales.common.calendar import TIME_GRIDS
from fedkg.tasks.sales.config import PERIOD_NAMES, Frequency
from fedkg.tasks.sales.data.lines import Lines
from fedkg.tasks.sales.data.reading import read_future, read_sales
from fedkg.tasks.sales.data.sheets import SINGLE_SERIES
from fedkg.tasks.sales.data.spacing import named_frequency, regular_frequency
from fedkg.tasks.sales.data.table import SalesTable

_log = logging.getLogger(__name__)


def _is_coarser(found: Frequency | None, frequency: Frequency) -> bool:
    return found is not None and TIME_GRIDS[found].year < TIME_GRIDS[frequency].year


def read_history(source: Any, options: ReadOptions, frequency: Frequency, *, vouched: bool) -> SalesTable:
    """Finer rows are summed. Coarser ones are refused, unless the user has `vouched` for the frequency."""

    def check(lines: Lines) -> None:
        named = named_frequency(lines.cells.options.date_format)
        found = named or (None if vouched else regular_frequency(lines.group, lines.day))
        if _is_coarser(found, frequency):
            advice = f"; if they are {frequency} sales that lack rows, add --frequency {frequency}" * (
                not named
            )
            raise InputError(f"these are {found} sales, but the model is for {frequency} sales{advice}")

    return read_sales(source, options, strict=True, check=check)


def read_wanted(
    source: Any, options: ReadOptions, frequency: Frequency, past: SalesTable | None
) -> SalesTable:
    """The future table needs no column of series if the history has only one."""
    if not getattr(options, "series", None) and (past is None or len(past.series) == 1):
        options = options.model_copy(update={"series": past.series[0] if past else SINGLE_SERIES})
    future, period = read_future(source, options), PERIOD_NAMES[frequency]
    if (named := named_frequency(future.options.date_format)) and _is_coarser(named, frequency):
        raise InputError(
            f"the future rows are {PERIOD_NAMES[named]}s, but the model is for {frequency} sales; ask for"
            f" each {period}, or train a model with --frequency {named}"
        )
    if _is_coarser(found := regular_frequency(future.owner, future.day, min_steps=1), frequency):
        _log.warning("the future dates look %s, but each forecast is for one %s", found, period)
    return future


def history_spans(history: SalesTable, future: SalesTable, aliases: Mapping[str, str]) -> list[slice]:
    """The history's rows for each of the future's series."""
    spans = {name: slice(*history.starts[at : at + 2]) for at, name in enumerate(history.series)}
    return [spans.get(aliases.get(name, name), slice(0, 0)) for name in future.series]


def without_past_dates(history: SalesTable, future: SalesTable, aliases: Mapping[str, str]) -> SalesTable:
    """Drop the future's rows for a series' past, if it spans all of that and more, as Prophet's does."""
    grid = TIME_GRIDS[history.frequency]
    wanted, keep, unused = grid.period(future.day), np.ones(len(future), bool), 0
    for at, span in enumerate(history_spans(history, future, aliases)):
        rows = slice(*future.starts[at : at + 2])
        sold = grid.period(history.day[span][np.isfinite(history.sales[span])])
        if len(sold) and wanted[rows][0] <= sold[0] and sold[-1] < wanted[rows][-1]:
            keep[rows] = wanted[rows] > sold[-1]
        else:
            unused += int(np.count_nonzero(sold >= wanted[rows][0]))
    if unused:
        _log.warning("%d rows of history on or after their series' first future date are not used", unused)
    if not keep.all():
        _log.warning("%d future rows repeat the history's dates, and are left out", np.count_nonzero(~keep))
    return future.select(keep)
