"""Puts together a table that is kept in several files. Each is parsed alone, so no row spans two."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.location import Part
from fedkg.tables.names import key, shown
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import NoHeader
from fedkg.tables.typed import as_text

_log = logging.getLogger(__name__)

_FORMATS = {"encoding", "separator", "header_row", "sheet"}


def read_parts(
    parts: Sequence[Part], read: Callable[[Part, ReadOptions], Cells], options: ReadOptions, *, strict: bool
) -> Cells:
    """Unless `strict`, a part that cannot be read is left out: it may be all of one unit's rows."""
    found: dict[str, Cells] = {}
    faults = []
    for part in parts:
        try:
            cells = read(part, options)
        except InputError as error:
            if strict:
                raise InputError(str(error)) if found and isinstance(error, NoHeader) else error from None
            faults.append(str(error))
            continue
        found[part.name] = cells
        if strict:
            _require_same_columns(next(iter(found.items())), (part.name, cells))
            # A registration stores one set of formats, so all parts must be readable with it.
            formats = cells.options.model_dump(include=_FORMATS, exclude_none=True)
            options = options.model_copy(update=formats)
    if not found:
        raise InputError(faults[0] if faults else "no file with data was found there")
    if faults:
        _log.warning("%d of %d parts are left out, such as %s", len(faults), len(parts), faults[0])
    return _concatenate(found, options)


def _require_same_columns(first: tuple[str, Cells], other: tuple[str, Cells]) -> None:
    for (name, cells), (other_name, other_cells) in ((first, other), (other, first)):
        has = {(ours, key(title)) for ours, title in other_cells.titles.items()}
        lacking = [title for ours, title in cells.titles.items() if (ours, key(title)) not in has]
        if lacking := lacking or sorted(dict(cells.spread).keys() - dict(other_cells.spread).keys()):
            raise InputError(
                f"{other_name} has no column {shown(lacking[0])}, which {name} has;"
                " give all parts the same columns, or choose some with a pattern like 'part-*.csv'"
            )


def _concatenate(found: Mapping[str, Cells], options: ReadOptions) -> Cells:
    parts = list(found.values())
    lengths = [len(cells) for cells in parts]

    def stacked(groups: Sequence[Mapping[str, Any]]) -> dict[str, pa.ChunkedArray]:
        columns = {}
        for name in dict.fromkeys(name for group in groups for name in group):
            pieces = [
                group[name] if name in group else pa.chunked_array([pa.nulls(length)])
                for group, length in zip(groups, lengths, strict=True)
            ]
            if len({piece.type for piece in pieces}) > 1:
                pieces = [as_text(piece, options.decimal) for piece in pieces]
            columns[name] = pa.chunked_array([c for piece in pieces for c in piece.chunks], pieces[0].type)
        return columns

    titles = dict(parts[0].titles)
    for cells in parts:
        titles |= {ours: title for ours, title in cells.titles.items() if ours not in titles}
    return replace(
        parts[0],
        columns=stacked([cells.columns for cells in parts]),
        titles=titles,
        options=options.model_copy(update={"columns": dict(titles)}),
        keep=np.ones(sum(lengths), bool),
        spread=list(stacked([dict(cells.spread) for cells in parts]).items()),
        parts=list(zip(found, np.cumsum([0, *lengths[:-1]]).tolist(), strict=True)),
    )
