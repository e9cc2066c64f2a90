"""Fills the templates. A page is one file, and its policy lets it load nothing else."""

import base64
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedkg.reports import drawing
from fedkg.reports.charts import Plot
from fedkg.reports.section import Section, cell_text, numeric_columns
from fedkg_crypto.hashing import sha256

# Widths in characters that `style.css` has a rule for. In less room, a table's rows become cards.
_WIDTHS = range(32, 108, 4)
_PADDING, _MAX_UNBROKEN = 2, 14
_FIRST_CJK = 0x2E80


def _width(word: str) -> int:
    """In widths of a digit, roughly."""
    return math.ceil(
        sum(1.8 if ord(c) >= _FIRST_CJK else 1.3 if c.isupper() or c in "mw%" else 1 for c in word)
    )


def _least_widths(section: Section) -> list[int]:
    """In characters. A column holds its longest number, and its longest word unless that is very long."""
    widths = []
    for title, is_numeric, cells in zip(
        section.columns, numeric_columns(section.rows), zip(*section.rows, strict=True), strict=True
    ):
        texts = [cell_text(cell) for cell in cells]
        words = [word for text in (title, *texts) for word in text.split()]
        unbroken = min(max(map(_width, words), default=0), _MAX_UNBROKEN)
        # A sentence in a narrow column would be a word to a line.
        widths.append(max(unbroken, *(len(t) if is_numeric else min(len(t) // 3, 24) for t in texts)))
    return widths


def _table_layout(section: Section) -> dict[str, Any]:
    widths = _least_widths(section)
    needs = next((each for each in _WIDTHS if each >= sum(widths) + _PADDING * len(widths)), "more")
    return {"needs": needs, "widths": widths, "numeric": numeric_columns(section.rows)}


def _legend(section: Section) -> Sequence[tuple[str, str]]:
    marks = (mark for chart in section.charts if isinstance(chart, Plot) for mark in chart.marks)
    entries = ((f"{m.kind} {drawing.colour_class(m.colour)}", m.label) for m in marks if m.label)
    return list(dict.fromkeys(entries))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fedkg.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bars_scale": drawing.bars_scale,
        "cell_text": cell_text,
        "colour_class": drawing.colour_class,
        "digest": lambda script: base64.b64encode(sha256(script.encode())).decode(),
        "draw": drawing.draw,
        "legend": _legend,
        "table_layout": _table_layout,
    }
    environment.globals["table_widths"] = _WIDTHS
    environment.tests["plot"] = lambda chart: isinstance(chart, Plot)
    environment.tests["a_number"] = lambda value: value == value
    return environment


def render_template(name: str, **values: Any) -> str:
    # A lone surrogate, from a file's name, say, cannot be written as UTF-8.
    return _environment().get_template(name).render(values).encode(errors="replace").decode()
