"""Names that become paths, labels and certificate subjects: of members, data sets and time zones."""

import re
from zoneinfo import ZoneInfo

from fedkg.errors import InputError

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"{name!r} cannot be a name: use up to 63 letters, digits, '-', '_' or '.'")
    return name


def find_zone(name: str) -> ZoneInfo | None:
    try:
        return ZoneInfo(name)
    # zoneinfo imports each part of the name from tzdata, so it fails in every way that an import can.
    except (KeyError, ValueError, TypeError, OSError, RecursionError):
        return None


def checked_zone(name: str) -> ZoneInfo:
    if not (zone := find_zone(name)):
        raise InputError(f"unknown time zone {name!r:.80}; write it like Europe/Paris")
    return zone
