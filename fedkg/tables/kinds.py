"""Whether a column holds numbers or text."""

import math
import re

import numpy as np

from fedkg.tables.cells import Cells
from fedkg.tables.numbers import BLANKS, BOOLEANS, parse_number, read_numbers, stores_numbers
from fedkg.tables.options import Kind
from fedkg.tables.typed import decoded

_UNIT_OF_MEASURE = re.compile(r" [^\d\s]{1,4}$")
_PADDED_CODE = re.compile(r"0\d+")


def detect_kind(cells: Cells, name: str) -> Kind:
    """Numbers if most distinct values look like numbers, so that a typing error is refused."""
    if not cells.strict:
        return "text"
    if stores_numbers(cells, name):
        return "number" if np.nan_to_num(read_numbers(cells, name)).any() else "text"
    distinct = cells.encoded(name)[0].sort()
    words = {word.strip().lower() for word in decoded(distinct)[:: len(distinct) // 1000 + 1]} - BLANKS
    # Blanks and zeros say nothing of what may come later, and text can hold anything.
    if words <= {"0"} or any(map(_PADDED_CODE.fullmatch, words)):
        return "text"
    if words <= BOOLEANS.keys():
        return "number"
    bare = [_UNIT_OF_MEASURE.sub("", word) for word in words - BOOLEANS.keys()]
    numeric = sum(any(math.isfinite(parse_number(word, mark)) for mark in ".,") for word in bare)
    return "number" if 2 * numeric > len(words) else "text"
