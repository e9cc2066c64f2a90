"""Numbers as people write them, and a table's decimal mark."""

import math
import re
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Mask
from fedkg.tables.cells import Cells
from fedkg.tables.typed import as_numpy, decoded

BLANKS = frozenset({"", "na", "nan", "<na>", "null", "none", "\\n", "n/a", "#n/a", "n.a.", ".", ".."})
"""What people, spreadsheets, R, SAS, pandas and databases write for a missing value."""
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_CURRENCY, _MINUS, _SPACE = "$€£¥₹", "\u2212-", " \xa0\u202f\u2009"
DASH = re.compile(rf"\s*[{_CURRENCY}]?\s*[\u2013\u2014{_MINUS}]{{1,2}}\s*[{_CURRENCY}]?\s*")
"""An accountant's zero. Elsewhere it stands for a blank, so only the column's reader knows its value."""


def _grammar(mark: str, other: str) -> str:
    """A pattern that Arrow reads as Python does, once its `\\d` covers all scripts' digits."""
    gap, padding = f"[{other}{_SPACE}'\u2019]", f"[{_SPACE}\t\r\n]*"
    whole = rf"[1-9]\d{{0,2}}(?:{gap}\d{{3}})+|[1-9]\d?(?:{gap}\d\d)+{gap}\d{{3}}|\d+"
    return (
        rf"^{padding}([+({_MINUS}]?[{_CURRENCY}]?[{_SPACE}]?[{_MINUS}]?)"
        rf"((?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
        rf"([{_SPACE}]?[{_CURRENCY}%]?[){_MINUS}]?){padding}$"
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def parse_number(text: str, mark: str, dash: float = math.inf) -> float:
    """NaN if blank, and infinite if unreadable."""
    if (word := text.strip().lower()) in BLANKS or word in BOOLEANS:
        return BOOLEANS.get(word, math.nan)
    if not (parts := re.match(_GRAMMARS[mark], text)):
        return dash if DASH.fullmatch(text) else math.inf
    signs = re.sub(r"[^-()]", "", (parts[1] + parts[4]).replace("\u2212", "-"))
    number = float(re.sub(rf"[^\d{mark}]", "", parts[2]).replace(mark, ".") + (parts[3] or ""))
    return {"": number, "-": -number, "()": -number}.get(signs, math.inf) / (100 if "%" in word else 1)


def stores_numbers(cells: Cells, name: str) -> bool:
    kind = getattr(cells.columns[name], "type", pa.null())
    return bool(pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _evidence(cells: Cells, name: str) -> NDArray[np.uint8]:
    """Per row: 1 if the cell proves a decimal point, 2 a comma; 3 or 4 if its point or comma is ambiguous."""
    values, codes = cells.encoded(name)
    patterns = (each.replace(r"\d", r"\p{Nd}") for each in (*_GRAMMARS.values(), ",", "[.,]"))
    point, comma, has_comma, has_mark = (as_numpy(pc.match_substring_regex(values, p)) for p in patterns)
    evidence = has_mark * (point + 2 * comma + (point & comma & has_comma))
    if not evidence.any():
        return np.zeros(len(cells), np.uint8)
    return np.asarray(evidence.astype("u1")[codes] * cells.keep)


def settle_decimal(
    cells: Cells, numeric: Sequence[str], labels: Sequence[str] = (), unit: NDArray[np.int32] | None = None
) -> None:
    """Choose the decimal mark, or refuse if any one unit's rows could change the value of another's cell.

    `labels` count too, since a job may read them as numbers. Without `unit`, no number can reach 1,000.
    """
    if cells.options.decimal:
        return
    separator = cells.options.separator
    found = {name: _evidence(cells, name) for name in (*numeric, *labels) if not stores_numbers(cells, name)}

    def rows(*codes: int, names: Sequence[str] = tuple(found)) -> Mask:
        each = (found[name] == code for name in names if name in found for code in codes)
        return reduce(np.logical_or, each, np.zeros(len(cells), bool))

    marks = {",": 2, ".": 1} if separator == ";" else {".": 1, ",": 2}
    proven = [mark for mark, code in marks.items() if rows(code, names=numeric).any()]
    written = [mark for mark, code in marks.items() if rows(code + 2).any()]
    mark = (proven or written or list(marks))[0]
    if unit is not None and written:
        # Programs that put commas between cells use the point, so it takes two units to prove a comma there.
        customary = separator in (",", None) and written == ["."]
        point, comma = customary or rows(1).any(), len(np.unique(unit[rows(2)]))
        mark = "," if comma else "."
        if (rows(1).any() if comma else not point) or (comma and customary and (comma < 2 or not separator)):
            name = next(name for name in found if (found[name] > 2).any())
            raise InputError(
                f"{cells.titles[name]} {cells.cell(name, int(np.argmax(found[name] > 2)))} could have a"
                " decimal mark or a thousands separator; name the mark with --decimal . or --decimal ,"
            )
    if mark == "," and not separator and (rows(1).any() or len(found) < len(numeric) + len(labels)):
        raise InputError("some numbers are stored as text with a comma; name the decimal mark with --decimal")
    cells.settle(decimal=mark)


def read_numbers(cells: Cells, name: str, hint: str = "", dash: float = math.inf) -> NDArray[np.float64]:
    """A column of numbers, with NaN for blanks."""
    numbers, with_comma = (
        parse_numbers(cells, name, dash),
        " with a decimal comma" * (cells.options.decimal == ","),
    )
    cells.refuse(np.isinf(numbers), name, f"is not a number{with_comma}{hint}")
    return numbers


def parse_numbers(cells: Cells, name: str, dash: float = math.inf) -> NDArray[np.float64]:
    """NaN where blank, and infinite where unreadable."""
    mark = cells.options.decimal or "."
    # Adding zero turns -0 into 0, so that equal numbers are identical.
    if stores_numbers(cells, name):
        stored = cells.columns[name]
        # Widening a float32 would turn 0.1 into 0.10000000149011612.
        numbers = stored if stored.type == pa.float64() else stored.cast("string").cast("double")
        return np.asarray(numbers.to_numpy() + 0.0)
    values, codes = cells.encoded(name)
    # Coordinates can all be distinct, so Arrow converts the cells that are only digits and a mark.
    plain = pc.match_substring_regex(values, rf"^-?\d+([{mark}]\d+)?$")
    distinct = np.empty(len(values))
    distinct[as_numpy(plain)] = as_numpy(pc.replace_substring(values.filter(plain), ",", ".").cast("double"))
    distinct[~as_numpy(plain)] = [
        parse_number(w, mark, dash) for w in decoded(values.filter(pc.invert(plain)))
    ]
    return (distinct + 0.0)[codes]
