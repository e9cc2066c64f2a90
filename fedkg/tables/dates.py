"""Dates and times as people write them. Day-first and month-first are never guessed where both fit."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.cells import Cells
from fedkg.tables.names import shown

DAY = 86_400
EPOCH = datetime(1970, 1, 1)
EARLIEST, LATEST = ((datetime(year, 1, 1) - EPOCH).total_seconds() for year in (1901, 2200))
MAX_OFFSET = 14 * 3600

Moment = tuple[float, float]
"""The clock's reading in seconds since 1970, and the offset from UTC written beside it, or NaN."""
_UNREADABLE = (math.inf, math.nan)

# Per format: what it looks like, seconds per unit, and its zero in seconds since 1970.
_COUNTS = {
    "unix": (r"\d{9,10}(\.\d+)?", 1.0, 0),
    "unix-ms": (r"\d{12,13}", 0.001, 0),
    "excel": (r"\d{5}([.,]\d+)?", DAY, -25_569 * DAY),
}
_NUMERIC = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%Y/%m/%d", "%Y/%m", "%m/%Y")
_NAMED = ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%d%b%Y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%b-%Y")
_FORMATS = (
    "iso",
    *(each.replace("/", mark) for each in _NUMERIC for mark in "/-."),
    *_NAMED,
    *(each.replace("%b", "%B") for each in _NAMED),
    *("%y-%m-%d", "%Y%m%d", "%G-W%V", "%a %b %d %Y", "%a, %d %b %Y", "%A, %B %d, %Y", "%A, %d %B %Y"),
    *("%Y年%m月%d日", "unix", "unix-ms"),
)
_CLOCK = re.compile(
    r"(?:T|,?\s+|^)(\d\d?):([0-5]\d)(?::([0-5]\d)(?:[.,]\d+)?)?(?:\s*([AP])M)?"
    r"(?:\s*(Z|UTC|GMT))?(?:\s*([+-])(\d\d)(?::?([0-5]\d))?)?(?=\s|$)",
    re.IGNORECASE,
)
_CLOCK_FORMAT = re.compile(r"(?:T|,?\s+|^)%[HI]:%M(?::%S)?(?:[.,]%f)?(?:\s*%p)?(?:\s*(?:%z|%Z|Z|UTC|GMT))?")
_ISO = r"\d{4}-\d\d-\d\d[T ]([01]\d|2[0-3]):\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)?"


def _split(text: str) -> tuple[str, float, float]:
    """The text less its time of day, that time in seconds, and its offset."""
    if not (clock := _CLOCK.search(text)):
        return text.strip(), 0, math.nan
    hours, minutes, seconds, half, utc, sign, zone_hours, zone_minutes = clock.groups()
    hour = int(hours)
    if hour > (12 if half else 23):
        return text, 0, math.nan
    if half:
        hour = hour % 12 + 12 * (half in "Pp")
    offset = 0.0 if utc else math.nan
    if sign:
        offset = (int(zone_hours) * 3600 + int(zone_minutes or 0) * 60) * (-1 if sign == "-" else 1)
    rest = text[: clock.start()] + text[clock.end() :]
    return rest.strip(), hour * 3600 + int(minutes) * 60 + int(seconds or 0), offset


def _parse_date(text: str, form: str) -> Moment:
    if form in _COUNTS:
        pattern, unit, zero = _COUNTS[form]
        if not re.fullmatch(pattern, text):
            return _UNREADABLE
        count = float(text.replace(",", "."))
        return math.floor(round(count * unit, 3)) + zero, math.nan if form == "excel" else 0
    if form.endswith("%V"):
        text, form = f"{text} 1", f"{form} %u"
    if form == "%Y%m%d" and len(text) != 8:
        return _UNREADABLE
    try:
        parsed = datetime.strptime(text, "%Y-%m-%d" if form == "iso" else form)
    except (ValueError, re.error):
        return _UNREADABLE
    offset = parsed.utcoffset()
    seconds = (parsed.replace(tzinfo=None, microsecond=0) - EPOCH).total_seconds()
    return seconds, math.nan if offset is None else offset.total_seconds()


def _parser(form: str) -> Callable[[str], Moment]:
    date_form = _CLOCK_FORMAT.sub("", form).strip()

    @functools.lru_cache(1 << 16)
    def parse_date(text: str) -> Moment:
        moment = _parse_date(text, date_form)
        if moment is _UNREADABLE and not _contradicts_iso(form):
            return _parse_date(text, "iso")
        return moment

    @functools.lru_cache(1 << 16)
    def parse(text: str) -> Moment:
        if not text.strip():
            return math.nan, math.nan
        if len(text) > 100:
            return _UNREADABLE
        date, seconds, offset = _split(text)
        midnight, date_offset = parse_date(date)
        return midnight + seconds, date_offset if math.isnan(offset) else offset

    return parse


def _contradicts_iso(form: str) -> bool:
    """ISO dates are read under any format but one that gives their shape another meaning."""
    return form.startswith("%Y-%d")


def _detect(texts: Iterable[str], title: str) -> str:
    """The one format that fits; or else the one that fits best, so that a bad cell gets the blame."""
    dates = dict.fromkeys(_split(text)[0] for text in texts if len(text) <= 100)
    # A few thousand distinct dates cover years. More than that are counts, which cannot be confused.
    sample = [date for date in dates if date and not re.fullmatch(r"\d{4}-\d\d?-\d\d?", date)][:5000]
    probes = sample[:: len(sample) // 20 + 1]
    readings = {
        form: [_parse_date(date, form)[0] for date in sample]
        for form in _FORMATS
        if any(_parse_date(date, form) is not _UNREADABLE for date in probes)
    }
    if not readings:
        return "iso"
    best, *others = sorted(readings, key=lambda form: readings[form].count(math.inf))
    for other in (other for other in others if math.inf not in readings[other]):
        for date, one, another in zip(sample, readings[best], readings[other], strict=True):
            if one != another:
                raise InputError(
                    f"{title} {shown(date)} is ambiguous: day and month could be either way round;"
                    f" say which with --date-format {best} or --date-format {other}"
                )
    return best


def _read_iso(cells: Cells, name: str) -> list[NDArray[Any]]:
    """DuckDB reads plain ISO 8601, and leaves the rest as infinite."""
    parsed, text = cells.halves(name)
    clock = (
        f"case when {text} like '____-__-__' then try_strptime({text}, '%Y-%m-%d')"
        f" when regexp_full_match({text}, '{_ISO}') then try_cast(left({text}, 19) as timestamp) end"
    )
    offset = (
        f"case when {parsed} is not null then 0::double when ends_with({text}, 'Z') then 0"
        f" when strlen({text}) >= 25 and {text}[-3] = ':' then try_cast({text}[-6] || '60' as double)"
        f" * (try_cast({text}[-5:-4] as double) * 60 + try_cast({text}[-2:] as double)) end"
    )
    return cells.fetch(f"coalesce({parsed}, epoch({clock}), 'inf')", f"coalesce({offset}, 'nan')::float")


def read_clock(cells: Cells, name: str) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Each row's `Moment`. The reading is NaN where the cell is blank or the row was set aside for it."""
    form = cells.options.date_format
    clock, offset = _read_iso(cells, name)
    if _contradicts_iso(form or ""):
        clock[:] = np.inf
    odd = np.isinf(clock)
    texts = cells.written(name, odd)
    form = form or _detect(texts, cells.titles[name])
    cells.settle(date_format=form)
    clock[odd], offset[odd] = np.fromiter(map(_parser(form), texts), np.dtype((float, 2)), len(texts)).T
    problem = f"is not a date in the format {form}; correct it, or set --date-format"
    cells.refuse(np.isinf(clock), name, f"{problem} (as in %d/%m/%Y, or excel for serial numbers)")
    impossible = (clock < EARLIEST) | (clock >= LATEST) | (np.abs(offset) > MAX_OFFSET)
    cells.refuse(impossible, name, "is not between 1901 and 2199, within 14 hours of UTC")
    clock[impossible] = np.nan
    return clock, offset
