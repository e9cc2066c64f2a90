"""Ids that a spreadsheet or a typist has changed: `7`, `007` and `7.0`, or `Tea`, `TEA` and `tea.`."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fedkg.tables.names import shown

_log = logging.getLogger(__name__)

TOTAL = r"(?:(?:grand|sub)[ -]?)?totals?:?|sum|summe|gesamt(?:ergebnis)?|total général"
"""What a spreadsheet writes in place of an id, in a row that adds up the others."""


def loose(text: str) -> str:
    """Ids that are joined from several columns are loosened part by part."""
    text = re.sub(r"(?:(?<=\d)\.0+|\.)(?=/|$)", "", unicodedata.normalize("NFKC", text).casefold())
    return re.sub(r"(?<![^/])0+(?=\d+(?:/|$))", "", text)


def _by_loose(ids: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for each in dict.fromkeys(ids):
        groups[loose(each)].append(each)
    return groups


def spelt_alike(ids: Iterable[str]) -> list[list[str]]:
    return [group for group in _by_loose(ids).values() if len(group) > 1]


def match_ids(asked: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each asked id that is not known, the known one that is spelt almost alike, if there is just one."""
    ids = set(known)
    if not (unknown := [each for each in dict.fromkeys(asked) if each not in ids]):
        return {}
    groups = _by_loose(ids)
    found = {each: alike[0] for each in unknown if len(alike := groups.get(loose(each), [])) == 1}
    if found:
        one, other = map(shown, next(iter(found.items())))
        _log.warning("%s was taken to be %s in the history (ids matched so: %d)", one, other, len(found))
    return found


def lacking_history(ids: Sequence[str], asked: int, noun: str) -> str:
    examples = f": {', '.join(map(shown, ids[:3]))}{', ...' * (len(ids) > 3)}" if ids else ""
    return f"{len(ids):,} of {asked:,} {noun} had no history{examples}"
