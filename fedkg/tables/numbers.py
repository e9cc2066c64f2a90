"""Columns of numbers, and their decimal mark."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.names import shown
from fedkg.tables.numerals import parse_number
from fedkg.tables.shortcuts import POINT_NUMBER


def settle_decimal(cells: Cells, names: Sequence[str], *, grouped: bool = True) -> None:
    """Take the decimal mark from the first cell that proves it. Only `grouped` numbers can reach 1,000."""
    if cells.options.decimal:
        return
    marks = ",." if cells.options.separator == ";" else ".,"
    doubtful = []
    for name in (name for name in names if not cells.stored_number(name)):
        column = cells.text(name)
        for mark in marks:
            rest = f"where contains({column}, '{mark}') and not regexp_matches({column}, '[A-DF-Za-df-z]')"
            for text in cells.fetch(column, rest=f"{rest} limit 5000")[0]:
                fitting = [each for each in marks if math.isfinite(parse_number(text, each))]
                if len(fitting) == 1 or (fitting and not grouped):
                    cells.settle(decimal=fitting[0] if len(fitting) == 1 else mark)
                    return
                # Programs that put commas between cells, and workbooks, use the point.
                if fitting and (mark == "," or cells.options.separator not in (",", None)):
                    doubtful.append((name, text))
    if doubtful:
        name, text = doubtful[0]
        raise InputError(
            f"{cells.titles[name]} {shown(text)} could have a decimal mark or a thousands separator;"
            " name the decimal mark with --decimal . or --decimal ,"
        )
    cells.settle(decimal=marks[0])


def read_numbers(cells: Cells, name: str, hint: str = "") -> NDArray[np.float64]:
    """A column of numbers, with NaN for blanks."""
    mark, column = cells.options.decimal or ".", cells.text(name)
    if stored := cells.stored_number(name):
        (numbers,) = cells.fetch(f"coalesce({stored}, 'nan')")
    else:
        # DuckDB reads the plain cells, and leaves the rest as infinite.
        parsed, text = cells.halves(name) if mark == "." else ("null", f"translate({column}, ',.', '.x')")
        (numbers,) = cells.fetch(
            f"coalesce({parsed}, {POINT_NUMBER.parse.format(text)}, if({text} is null, 'nan', 'inf')::double)"
        )
        odd = np.isinf(numbers)
        texts = cells.written(name, odd)
        known = {text: parse_number(text, mark) for text in set(texts)}
        numbers[odd] = [known[text] for text in texts]
    problem = "is not a number" + (" with a decimal comma" if mark == "," else "")
    cells.refuse(np.isinf(numbers), name, problem + hint)
    # Adding zero turns -0 into 0, so that equal numbers are identical.
    numbers += 0.0
    return numbers
