"""A part of a report. All text in it is plain text: the page and the terminal escape it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedkg.reports.charts import Bars, Plot

Cell = str | int | float


@dataclass(frozen=True, kw_only=True)
class Section:
    """Its parts appear in this order."""

    title: str
    lead: Sequence[str] = ()
    """What a reader needs before the figures, such as the meaning of a measure."""
    charts: Sequence[Plot | Bars] = ()
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()
    paragraphs: Sequence[str] = ()


class Figure(str):
    """A number that is already written out. It is aligned like any other number, and never broken."""


def cell_text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.3f}"


def numeric_columns(rows: Sequence[Sequence[Cell]]) -> list[bool]:
    return [
        any(isinstance(cell, Figure) or not isinstance(cell, str) for cell in column)
        for column in zip(*rows, strict=True)
    ]


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
