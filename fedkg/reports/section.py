"""A part of a report. All text in it is plain text: the page and the terminal escape it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    figure: Figure | None = None
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str | int | float]] = ()


def cell_text(cell: str | int | float) -> str:
    if isinstance(cell, str):
        return cell
    return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.3f}"


def numeric_columns(rows: Sequence[Sequence[str | int | float]]) -> list[bool]:
    return [any(not isinstance(cell, str) for cell in column) for column in zip(*rows, strict=True)]
