"""A table as a job's declaration sees it, and the check that the two agree."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.names import shown
from fedkg.task.tabular.columns import Declaration, SharedColumn
from fedkg.task.tabular.common.objectives import Array
from fedkg.task.tabular.data.table import Column, RowTable
from fedkg.task.units import Units

_log = logging.getLogger(__name__)


def shared_rows(table: RowTable, declaration: Declaration) -> dict[str, Array]:
    """`numbers`, `categories` and `texts`, each [rows, columns]. A column that the table lacks is blank."""

    def stacked(columns: list[Array], dtype: Any) -> Array:
        return np.array(columns, dtype).reshape(len(columns), len(table)).T

    column = table.column
    return {
        "numbers": stacked(
            [column(c.name).numbers().clip(c.low, c.high) for c in declaration.numbers], float
        ),
        "categories": stacked([column(c.name).categories(c) for c in declaration.texts], np.int32),
        "texts": stacked([column(c.name).texts() for c in declaration.featured], object),
    }


def targets(table: RowTable, declaration: Declaration) -> Array:
    """Each row's number, or the index of its class. NaN where that is blank or unusable.

    It raises if the header lacks the column, which depends on no row.
    """
    if not table.find(declaration.target):
        has = ", ".join(map(shown, list(table.columns)[:12])) + ", ..." * (len(table.columns) > 12)
        raise InputError(
            f"{table.source}: no column {shown(declaration.target)}, the target, among {has};"
            f" name it with --column {declaration.target}=YOURS"
        )
    column = table.column(declaration.target)
    if declaration.classes:
        index = column.index_in(declaration.classes)
        return np.where((index >= 0) & (index < len(declaration.classes)), index, np.nan)
    numbers = column.numbers()
    return (
        np.where(np.isin(numbers, (0, 1)), numbers, np.nan) if declaration.objective == "binary" else numbers
    )


def units(table: RowTable, declaration: Declaration) -> Units:
    """Rows without a usable target are left out."""
    target = targets(table, declaration).clip(*declaration.target_range)
    return table.units(shared_rows(table, declaration) | {"target": target}, ~np.isnan(target))


def check(tables: Sequence[RowTable], declaration: Declaration) -> None:
    """Raise for cells that a job would have to take as blanks, and warn of those that it would change."""
    for declared in declaration.shared:
        if not any(table.find(declared.name) for table in tables):
            raise InputError(
                f"{tables[0].source}: no column {shown(declared.name)}, which is declared as shared;"
                f" name it with --column {declared.name}=YOURS"
            )
    for table in tables:
        _check_target(table, declaration)
        for declared in declaration.shared:
            _check_shared(table, declared)


def _check_target(table: RowTable, declaration: Declaration) -> None:
    column, unusable = table.column(declaration.target), np.isnan(targets(table, declaration))
    if declaration.classes:
        problem = f"is not one of the classes {', '.join(map(shown, declaration.classes))}"
    elif declaration.objective == "binary":
        problem = 'is neither 0 nor 1; name the two classes, as in classes = ["stayed", "left"]'
    else:
        problem = "is not a number"
    _refuse(table, declaration.target, unusable & ~np.isnan(column.parsed), problem)
    if len(table) and unusable.all():
        raise InputError(f"{table.source}: the target {shown(declaration.target)} is blank in every row")


def _check_shared(table: RowTable, declared: SharedColumn) -> None:
    column, name = table.column(declared.name), shown(declared.name)
    if not table.find(declared.name):
        _log.warning("%s: no column %s, so it counts as blank", table.source, name)
    elif declared.kind == "number":
        _refuse(table, declared.name, np.isinf(column.parsed), "is not a number, as the column is declared")
        if outside := np.count_nonzero((column.parsed < declared.low) | (column.parsed > declared.high)):
            span = f"{declared.low:g} to {declared.high:g}"
            _log.warning("%s: %s is clipped to %s in %s rows", table.source, name, span, f"{outside:,}")
    elif declared.values and (other := column.index_in(declared.values) == len(declared.values)).any():
        count, example = f"{other.sum():,}", _first(column, other)
        _log.warning(
            "%s: %s has undeclared values, such as %s, in %s rows", table.source, name, example, count
        )


def _refuse(table: RowTable, name: str, rows: NDArray[np.bool_], problem: str) -> None:
    if rows.any():
        where = (
            f"unit_id {_first(table.unit, rows)}" if table.names_units else f"data row {rows.argmax() + 1:,}"
        )
        raise InputError(f"{table.source}: {where}: {name} {_first(table.column(name), rows)} {problem}")


def _first(column: Column, rows: NDArray[np.bool_]) -> str:
    return shown(column.words[column.codes[rows.argmax()]])
