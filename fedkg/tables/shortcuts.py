"""A column's commonest spelling can be parsed while the file is scanned, which saves storing it as text."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shortcut:
    parse: str
    """SQL from the text `{0}` to a double, or to null for any other spelling."""
    spell: str
    """SQL from that double back to text."""


POINT_NUMBER = Shortcut(
    # DuckDB would take 1_0 for ten.
    "case when not contains({0}, '_') then try_cast({0} as double) end",
    r"regexp_replace({0}::varchar, '\.0$', '')",
)
UTC_TIME = Shortcut(
    "case when strlen({0}) = 20 then epoch(try_strptime({0}, '%Y-%m-%dT%H:%M:%SZ')) end",
    "strftime(make_timestamp({0}::bigint * 1000000), '%Y-%m-%dT%H:%M:%SZ')",
)
