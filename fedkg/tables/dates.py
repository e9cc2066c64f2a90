"""Dates and times as people write them. Day-first and month-first are never guessed where both fit."""

import itertools
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.service.names import find_zone
from fedkg.tables.arrays import drop_unused, number_texts
from fedkg.tables.cells import Cells, encode
from fedkg.tables.names import shown, snake_case
from fedkg.tables.options import ReadOptions
from fedkg.tables.threads import map_ahead
from fedkg.tables.typed import as_numpy, decoded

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
_NAMED: tuple[str, ...] = (
    "%d %b %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %b %y",
    "%d%b%Y",
    "%b %d, %Y",
    "%b %d %Y",
    "%b %Y",
    "%b-%Y",
)
_NAMED += ("%b-%y", "%b %y", "%b '%y", "%b/%y", "%b%y", "%b/%Y", "%b%Y", "%b, %Y", "%Y-%b", "%Y %b", "%Y/%b")
_WEEKS_AND_QUARTERS = tuple(
    form
    for year, period in (
        *(("%G", f"{word}%V") for word in ("W", "Wk", "Wk ", "Week ", "KW", "KW ", "CW")),
        ("%Y", "Q%q"),
    )
    for mark in ("-", " ", "/", "", ", ")
    for form in (f"{year}{mark}{period}", f"{period}{mark or '.'}{year}")
)
# These look like months, so only a column's title can tell them apart.
_BARE = {
    "week": ("%G-%V", "%G/%V", "%G.%V", "%G_%V", "%G%V", "%V/%G", "%V-%G", "%V.%G"),
    "quarter": ("%Y-%q", "%Y/%q", "%Y.%q", "%Y%q", "%q/%Y"),
}
_TITLES = {"week": r"week|woche|semaine|semana|(^|_)(wk|kw|cw)(_|$)", "quarter": r"quarter|quartal|qtr"}
_DIGITS = {"%Y%m%d": 8, "%Y%m": 6, "%G%V": 6}
_FORMATS = (
    "iso",
    *(each.replace("/", mark) for each in _NUMERIC for mark in "/-."),
    *_NAMED,
    *(each.replace("%b", "%B") for each in _NAMED),
    *("%y-%m-%d", "%Y%m%d", "%a %b %d %Y", "%a, %d %b %Y", "%A, %B %d, %Y", "%A, %d %B %Y"),
    *_WEEKS_AND_QUARTERS,
    *("%Y%m", "%YM%m", "%Y-M%m", "%Y M%m", "%Y年%m月", "%Y年%m月%d日", "unix", "unix-ms"),
)
_CLOCK = re.compile(
    r"(?:T|,?\s+|^)(\d\d?):([0-5]\d)(?::([0-5]\d))?(?:\s*([AP])M)?"
    r"(?:\s*(Z|UTC|GMT))?(?:\s*([+-])(\d\d)(?::?([0-5]\d))?)?(?=\s|$)",
    re.IGNORECASE,
)
_CLOCK_FORMAT = re.compile(r"(?:T|,?\s+|^)%[HI]:%M(?::%S)?(?:[.,]%f)?(?:\s*%p)?(?:\s*(?:%z|%Z|Z|UTC|GMT))?")
_FRACTION = re.compile(r"(?<=:\d\d:\d\d)[.,]\d+")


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
    if len(text) != _DIGITS.get(form, len(text)):
        return _UNREADABLE
    if "%b" in form and "." not in form:
        text = re.sub(r"(?i)(?<=sep)t\b\.?|(?<=[a-z])\.", "", text)
    if named_period(form) == "week":
        text, form = f"{text} 1", f"{form.replace('%Y', '%G') if '%V' in form else form} %u"
    try:
        parsed = datetime.strptime(text, "%Y-%m-%d" if form == "iso" else form.replace("%q", "%m"))
        if "%q" in form:
            parsed = parsed.replace(month=3 * parsed.month - 2)
    except (ValueError, re.error):
        return _UNREADABLE
    offset = parsed.utcoffset()
    seconds = (parsed.replace(tzinfo=None, microsecond=0) - EPOCH).total_seconds()
    return seconds, math.nan if offset is None else offset.total_seconds()


def _read_date(text: str, form: str) -> Moment:
    """ISO dates are read under any format but one that gives their shape another meaning."""
    moment = _parse_date(text, form) if text else (math.nan, math.nan)
    return _parse_date(text, "iso") if moment is _UNREADABLE and not form.startswith("%Y-%d") else moment


def _detect(dates: list[str], title: str) -> str:
    """A format that fits every date, if all that do agree. More rows can then only narrow the choice."""
    dates = [date for date in dates if date and not re.fullmatch(r"\d{4}-\d\d?-\d\d?", date)]
    forms: tuple[str, ...] = _FORMATS
    if period := next((name for name, word in _TITLES.items() if re.search(word, snake_case(title))), None):
        forms = (
            *(form for form in forms if named_period(form) != "month" or "%m" not in form),
            *_BARE[period],
        )
    fitting = [form for form in forms if all(_parse_date(d, form) is not _UNREADABLE for d in dates)]
    if not fitting:
        # The table will be refused. The format that fits best puts the blame on a bad cell.
        sample = dates[:: len(dates) // 50 + 1]
        return min(forms, key=lambda form: sum(_parse_date(d, form) is _UNREADABLE for d in sample))
    best, *others = fitting
    for other, date in itertools.product(others, dates):
        if _parse_date(date, best)[0] != _parse_date(date, other)[0]:
            raise InputError(
                f"{title} {shown(date)} is ambiguous: day and month could be either way round;"
                f" say which with --date-format {best} or --date-format {other}"
            )
    return best


def _zero_minutes(chunk: pa.Array) -> tuple[pa.Array, NDArray[np.int16]]:
    """The texts with zeros for the minutes and seconds after their first colon, and those as seconds."""
    offsets = np.frombuffer(chunk.buffers()[1], np.int64, len(chunk) + 1, chunk.offset * 8)
    # The padding lets every row be read a few bytes past its colon.
    data = np.append(
        np.frombuffer(chunk.buffers()[2] or b"", "u1")[offsets[0] : offsets[-1]], np.zeros(8, "u1")
    )
    offsets, own = offsets - offsets[0], np.zeros(len(chunk), np.int16)
    colon = as_numpy(pc.find_substring(chunk, ":"))
    rows = np.flatnonzero(colon >= 0)
    at, end = (offsets[:-1] + colon)[rows], offsets[1:][rows]
    for unit in (60, 1):
        tens, ones = data[at + 1] - np.uint8(ord("0")), data[at + 2] - np.uint8(ord("0"))
        if not (fits := (data[at] == ord(":")) & (tens < 6) & (ones < 10) & (at + 2 < end)).all():
            rows, at, end, tens, ones = (each[fits] for each in (rows, at, end, tens, ones))
        own[rows] += (tens * 10 + ones) * np.int16(unit)
        data[at + 1] = data[at + 2] = ord("0")
        at = at + 3
    more = (data[at] == ord(".")) | (data[at] == ord(","))
    for _ in range(9 if more.any() else 0):
        at, end = at[more] + 1, end[more]
        more = (at < end) & (data[at] - np.uint8(ord("0")) < 10)
        data[at[more]] = ord("0")
    return pa.LargeStringArray.from_buffers(len(chunk), pa.py_buffer(offsets), pa.py_buffer(data)), own


def _whole_hours(column: pa.ChunkedArray) -> tuple[list[str], NDArray[np.int32], NDArray[np.int16]]:
    """The distinct texts with minutes and seconds zeroed, each row's index among them, and its seconds.

    Timestamps are nearly all distinct, but their hours are not.
    """
    parts = list(map_ahead(_zero_minutes, filter(len, column.chunks)))
    distinct, index = encode(hours for hours, _ in parts)
    seconds = np.concatenate([np.zeros(0, np.int16), *(own for _, own in parts)])
    return [_FRACTION.sub("", text, 1) for text in decoded(distinct)], index, seconds


def is_date(text: str, form: str | None = None) -> bool:
    """Whether the text is a date in this format, or in any that is detected."""
    date = _split(text)[0]
    forms = [_CLOCK_FORMAT.sub("", form).strip()] if form else (*_FORMATS, *_BARE["week"])
    return bool(re.search(r"\d\d", date)) and any(
        EARLIEST <= _read_date(date, each)[0] < LATEST for each in forms
    )


@cache
def named_period(form: str | None) -> str | None:
    """The word week, month or quarter, if that is all that a date in this format names."""
    fields = set(re.findall("%(.)", form or ""))
    periods = {"week": "UVW", "quarter": "q", "month": "mbB"}
    return (
        None if fields & set("djuwaA") else next((p for p, own in periods.items() if fields & set(own)), None)
    )


def read_clock(cells: Cells, name: str) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Each row's `Moment`. The reading is NaN where the cell is blank or the row was set aside for it."""
    texts, index, seconds = _whole_hours(cells.text(name))
    parts = [_split(text) if len(text) <= 100 else (text.strip() and "?", 0, math.nan) for text in texts]
    dates, date = number_texts(part[0] for part in parts)
    hour, zone = np.array([part[1:] for part in parts], float).reshape(-1, 2).T
    in_use = drop_unused(dates, date[index[cells.keep]])[0].tolist()
    form = cells.options.date_format or _detect(in_use, cells.titles[name])
    cells.settle(date_format=form)
    date_form = _CLOCK_FORMAT.sub("", form).strip()
    moments = np.array([_read_date(each, date_form) for each in dates], float).reshape(-1, 2)
    midnight, date_zone = moments[date].T
    # A time of day with no date is not a blank.
    midnight[np.isnan(midnight) & np.array([bool(text.strip()) for text in texts], bool)] = np.inf
    clock = (midnight + hour)[index]
    clock += seconds
    offset = np.asarray(np.where(np.isnan(zone), date_zone, zone), np.float32)[index]
    problem = f"is not a date in the format {form}; correct it, or set --date-format"
    cells.refuse(
        np.isinf(clock),
        name,
        f"{problem} (as in %d/%m/%Y, %G-%V for year and week, or excel for serial numbers)",
    )
    impossible = (clock < EARLIEST) | (clock >= LATEST) | (np.abs(offset) > MAX_OFFSET)
    cells.refuse(impossible, name, "is not between 1901 and 2199, within 14 hours of UTC")
    clock[impossible] = np.nan
    return clock, offset


def clock_parser(options: ReadOptions) -> Callable[[str], float]:
    """Gives one cell's local time, or NaN, and never raises. Dates are in ISO 8601 or `--date-format`."""
    zone = named_zone(options.timezone) if options.timezone else None
    read_date = cache(partial(_read_date, form=_CLOCK_FORMAT.sub("", options.date_format or "iso").strip()))

    def parse(text: str) -> float:
        day, seconds, offset = _split(re.sub(r"(?<=:\d\d)[.,]\d+", "", text[:101]))
        midnight, date_offset = read_date(day)
        clock, offset = midnight + seconds, date_offset if math.isnan(offset) else offset
        if not EARLIEST <= clock < LATEST or abs(offset) > MAX_OFFSET:
            return math.nan
        if math.isnan(offset) or zone is None:
            return clock
        instant = EPOCH.replace(tzinfo=UTC) + timedelta(seconds=clock - offset)
        return (instant.astimezone(zone).replace(tzinfo=None) - EPOCH).total_seconds()

    return parse


def named_zone(name: str) -> ZoneInfo:
    if not (zone := find_zone(name)):
        raise InputError(f"--timezone {name}: no such zone; use a name like Europe/Paris")
    return zone


def zone_offsets(zone: ZoneInfo, seconds: NDArray[np.float64], *, local: bool) -> NDArray[np.float64]:
    """The zone's offset at each UTC or local time. A local time that occurs twice is the first."""
    # Clocks change only on the quarter hour, so one look-up serves every time within it.
    quarters, index = np.unique(seconds // 900, return_inverse=True)
    times = (EPOCH.replace(tzinfo=zone if local else UTC) + timedelta(minutes=15 * q) for q in quarters)
    offsets = (time.astimezone(zone).utcoffset() or timedelta() for time in times)
    return np.array([offset.total_seconds() for offset in offsets])[index]
