"""Finds a table's header, and in it the columns that a task needs."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from fedkg.errors import InputError
from fedkg.tables.limits import MAX_COLUMNS, MAX_ROWS
from fedkg.tables.names import key, shown, snake_case, untyped
from fedkg.tables.options import ReadOptions


@dataclass(frozen=True)
class Field:
    name: str
    aliases: str = ""
    """Other usual names, best first. `a+b` joins two columns."""
    required: bool = True
    joiner: str = "/"
    by_own_name: bool = True


@dataclass(frozen=True, kw_only=True)
class Schema:
    fields: tuple[Field, ...]
    further: int = 0
    """How many columns beyond the fields may be read. With 0 they are ignored."""
    growing: bool = False
    """Whether further columns are still taken up once the options are settled."""
    companion: bool = False
    """Whether it is read with another table's options, which may name columns that it lacks."""
    header: tuple[str, ...] = ()
    """The columns of a text file that has no header."""
    encoding: str = "utf-8"
    hint: Callable[["Header"], str] = lambda header: ""
    """Further advice for a header that lacks a column."""
    max_rows: int = MAX_ROWS
    min_columns: int = 0
    """Tells a header from a title, and its separator from the others, where no field is required."""
    dated: bool = True
    """Whether reading settles a date format."""
    skipped: str = ""
    """A pattern for the keys of further columns that are read only if `--column` names them."""
    spread: Callable[["Header"], list[int]] | None = None
    """For a wide table, the positions of the columns that all hold one kind of value. A header needs some."""


class Header:
    """One row, read as column names."""

    def __init__(
        self,
        cells: Iterable[str],
        schema: Schema,
        options: ReadOptions,
        *,
        detect: bool,
        constants: Mapping[str, str] | None = None,
    ) -> None:
        self.names = [cell.strip() for cell in cells]
        while self.names and not self.names[-1]:
            self.names.pop()
        self.width = len(self.names)
        """The cells in each row. After them come the `constants`: columns of one value, by position."""
        self.constants: dict[int, str] = {}
        for name, value in (constants or {}).items():
            if key(name) not in map(key, self.names):
                self.constants[len(self.names)] = value
                self.names.append(name)
        if len(self.names) > MAX_COLUMNS:
            raise InputError(f"more than {MAX_COLUMNS:,} columns")
        self.schema, self._options, self._detect = schema, options, detect
        self._given = {snake_case(ours): theirs for ours, theirs in options.columns.items()}
        self._keys = [key(untyped(name)) for name in self.names]
        self.found = {each.name: found for each in schema.fields if (found := self._locate(each))}
        self.missing = [each.name for each in schema.fields if each.required and each.name not in self.found]
        self.spread = schema.spread(self) if schema.spread and not self.missing else []

    def _find(self, name: str) -> list[int]:
        """The positions of one column, or of all the parts of `a+b`."""
        if name in self.names:
            return [self.names.index(name)]
        parts = [key(untyped(part) if part in self.names else part) for part in name.split("+")]
        found = all(part and part in self._keys for part in parts)
        return [self._keys.index(part) for part in parts] if found else []

    def _may_lack(self, ours: str) -> bool:
        """Whether `--column` may have meant another table's column."""
        return self.schema.companion or ours in self._options.found_elsewhere

    def _locate(self, wanted: Field) -> list[int]:
        if wanted.name in self._given:
            found = self._find(self._given[wanted.name])
            if found or not self._may_lack(wanted.name):
                return found
        if not self._detect or not wanted.by_own_name:
            return []
        # A column that the user gave another meaning is not up for guessing. The unit may double as an id.
        taken = [self._find(theirs) for ours, theirs in self._given.items() if ours != "unit"]
        candidates = map(self._find, (wanted.name, *wanted.aliases.split()))
        return next((found for found in candidates if found and found not in taken), [])

    def columns(self) -> dict[str, list[int]]:
        """Our names for the columns to read, and their positions."""
        columns = dict(self.found)
        fields = [each.name for each in self.schema.fields]
        for ours, theirs in self._given.items():
            if found := columns.get(ours) or self._find(theirs):
                if self.schema.further:
                    columns[ours] = found
                elif ours not in fields and not self.schema.companion:
                    raise InputError(f"--column {ours}: choose from {', '.join(fields)}")
            elif not self._may_lack(ours):
                raise InputError(self.lacks([ours]))
        if self.schema.further and (self._detect or self.schema.growing):
            columns |= self._further(columns)
        for position in (position for found in columns.values() for position in found):
            if self._keys.count(self._keys[position]) > 1:
                raise InputError(f"two columns are named {shown(self.names[position])}")
        return columns

    def _further(self, columns: Mapping[str, list[int]]) -> dict[str, list[int]]:
        used = [found for ours, found in columns.items() if ours != "unit"]
        spelling = {key(name): name for name in self._options.kinds}
        reserved = {key(name) for name in (*columns, *(each.name for each in self.schema.fields))}
        further, spread = {}, set(self.spread)
        for position, (name, plain) in enumerate(zip(self.names, self._keys, strict=True)):
            # pandas writes its index under no name, and reads that back as "Unnamed: 0".
            skipped = re.fullmatch(rf"unnamed\d+|{self.schema.skipped}", plain) or position in spread
            if not skipped and [position] not in used:
                ours = "other_" * (plain in reserved) + snake_case(untyped(name))
                further[spelling.get(key(ours), ours)] = [position]
        if len(further) > self.schema.further:
            raise InputError(f"{len(further):,} further columns; the limit is {self.schema.further:,}")
        return further

    def lacks(self, names: Sequence[str]) -> str:
        wanted = " or ".join(shown(self._given[name]) if name in self._given else name for name in names)
        has = ", ".join(map(shown, self.names[:12])) + (", ..." if len(self.names) > 12 else "")
        return f"no column {wanted} among {has}; name it with --column {names[0]}=YOURS"


class NoHeader(InputError):
    """No row has the columns that the schema needs. Another schema may fit one of the `candidates`."""

    def __init__(self, message: str, candidates: Sequence[Header] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


def no_header(candidates: Iterable[Header]) -> InputError:
    """The error for the row that came closest to being a header."""
    named = [each for each in candidates if each.width]
    if not named:
        return InputError("it is empty; it needs at least a header")
    best = min(named, key=lambda each: (len(each.missing), -len(each.names)))
    if not best.missing and best.schema.spread:
        return InputError(best.schema.hint(best))
    if not best.missing:
        return InputError(f"it needs a header of at least {best.schema.min_columns} columns")
    return NoHeader(best.lacks(best.missing) + best.schema.hint(best), named)
