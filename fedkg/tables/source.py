"""Opens a file or data frame as `Cells`. Every table that fedkg reads comes in here."""

import codecs
import logging
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import duckdb

from fedkg.errors import InputError
from fedkg.tables import delimited, frames
from fedkg.tables.cells import Cells
from fedkg.tables.layout import Header, Layout, no_header
from fedkg.tables.limits import MAX_HEADER_ROW, MAX_LINE_CHARACTERS
from fedkg.tables.options import ReadOptions
from fedkg.tables.tally import Tally
from fedkg.tables.workspace import connect, with_room

_log = logging.getLogger(__name__)
# Keeping rows in order slows loading by a third, and only lets a message give a row's number.
_UNORDERED_FROM_BYTES = 100_000_000


@contextmanager
def open_table(source: Any, layout: Layout, options: ReadOptions, *, strict: bool = True) -> Iterator[Cells]:
    """Faults met while the table is open carry its name. Unless `strict`, nothing is detected."""
    is_file = isinstance(source, str | PathLike)
    name = str(source) if is_file else "the data frame"
    if not strict and not (options.columns and options.date_format and options.decimal):
        raise InputError(f"{name}: its formats are not settled; register the data set first")
    try:
        with (
            tempfile.TemporaryDirectory(prefix="fedkg-") as scratch,
            connect(scratch) as database,
        ):
            loader = _Loader(database, Path(scratch), layout, options, strict)
            cells = loader.file(Path(source)) if is_file else loader.frame(source)
            yield cells
    except (InputError, EOFError, zlib.error, UnicodeError, duckdb.Error) as error:
        raise InputError(f"{name}: {str(error).splitlines()[0]}") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None
    if cells.tally.set_aside:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in cells.tally.set_aside.items())
        _log.warning("%s: rows set aside (%s)", name, reasons)


@dataclass
class _Loader:
    """Fills the table `cells`: `c<n>` is the source's column n, less what a shortcut put in `q<n>`."""

    database: duckdb.DuckDBPyConnection
    scratch: Path
    layout: Layout
    options: ReadOptions
    strict: bool
    tally: Tally = field(default_factory=Tally)
    ordered: bool = True

    def file(self, path: Path) -> Cells:
        # DuckDB would read meaning into a path's wildcards, scheme and ending, so it never sees the user's.
        own = self.scratch / "source"
        if path.is_file():
            own.symlink_to(path.absolute())
        elif path.is_char_device():
            raise InputError("a device, not a file")
        else:
            with path.open("rb") as pipe, own.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        self.ordered = self.layout.companion or own.stat().st_size < _UNORDERED_FROM_BYTES
        with own.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return self._parquet(own)
        if magic == b"PK\x03\x04":
            return self._workbook(own)
        if magic == b"\xd0\xcf\x11\xe0":
            raise InputError("an xls or password-protected workbook; save it as plain xlsx or CSV")
        return self._text(delimited.TextFile(own, magic[:2] == b"\x1f\x8b", self._encoding()))

    def frame(self, frame: Any) -> Cells:
        if frames.library_of(frame) == "polars":
            frames.write_polars(frame, self.scratch / "frame")
            return self._parquet(self.scratch / "frame")
        names, plain = frames.plain_pandas(frame)
        self.database.register("frame", plain)
        return self._typed("frame", names)

    def _parquet(self, path: Path) -> Cells:
        try:
            return self._typed(f"read_parquet({_literal(path)}, hive_partitioning=false)")
        except duckdb.Error as error:
            raise InputError(f"not readable as Parquet: {str(error).replace(_literal(path), '')}") from None

    def _header(self, cells: list[str]) -> Header:
        return Header(cells, self.layout, self.options, detect=self.strict)

    def _cells(self, header: Header, **settled: Any) -> Cells:
        options = self.options.model_copy(update=settled)
        return Cells(self.database, header, options, self.tally, strict=self.strict, ordered=self.ordered)

    def _store(self, relation: str, header: Header, *, text: bool = True) -> None:
        """Keep the wanted columns of the rows that are not empty."""
        every = [f"c{at}" for at in range(len(header.names))]
        picks = {at: f"c{at}" for found in header.columns().values() for at in found}
        parsed = ["*"]
        for at, shortcut in header.shortcuts().items() if text else ():
            parsed.append(f"{shortcut.parse.format(f'c{at}')} as q{at}")
            picks[at] = f"q{at}, if(q{at} is null, c{at}, null) as c{at}"
        query = (
            f"create table cells as select {', '.join(picks.values())}"
            f" from (select {', '.join(parsed)} from {relation} as source({', '.join(every)})"
            f" where coalesce({', '.join(f'{column}::varchar' for column in every)}) is not null)"
        )
        self.database.execute(f"set preserve_insertion_order = {self.ordered}")
        with_room(self.database, lambda: self.database.execute(query))
        self.database.execute("reset preserve_insertion_order")

    def _typed(self, relation: str, names: list[str] | None = None) -> Cells:
        described = self.database.execute(f"describe from {relation}").fetchall()
        header = self._header(names or [column[0] for column in described])
        if header.missing:
            raise header.complaint()
        [(rows,)] = self.database.execute(f"select count(*) from {relation}").fetchall()
        if self.strict and rows > self.layout.max_rows:
            raise InputError(f"more than {self.layout.max_rows:,} rows")
        self._store(relation, header, text=False)
        return self._cells(header)

    def _encoding(self) -> str:
        latin = self.options.preset == "foursquare" and self.options.preset in self.layout.presets
        name = self.options.encoding or ("latin-1" if latin else "utf-8")
        try:
            "".encode(name)
            return codecs.lookup(name).name.removesuffix("-sig")
        except (LookupError, ValueError):
            raise InputError(f"--encoding {name}: no such text encoding") from None

    def _text(self, text: delimited.TextFile) -> Cells:
        if self.strict:
            text.check_size(self.layout.max_rows)
        separator, header, header_row = self._text_header(text)
        # With quotes, DuckDB and `records` can differ on an odd row. Which of them ran would depend on the
        # other rows, so a job's data always goes through `records` then.
        direct = text.encoding == "utf-8" and header_row <= 1 and (self.strict or not text.has_quotes())
        if not (direct and self._store_directly(text, separator, header, header_row)):
            with text.open() as file:
                rows = delimited.records(file, separator, len(header.names))
                self._store_tidied((row for row in rows if row[0] > header_row), header)
        return self._cells(header, encoding=text.encoding, separator=separator, header_row=header_row)

    def _store_directly(self, text: delimited.TextFile, separator: str, header: Header, row: int) -> bool:
        try:
            self._store(_read_csv(text, separator, header, row == 1, MAX_LINE_CHARACTERS - 10), header)
        except duckdb.Error:
            return False
        return True

    def _store_tidied(self, rows: Iterator[delimited.Record], header: Header) -> None:
        tidy = delimited.TextFile(self.scratch / "tidy", False, "utf-8")
        delimited.write_tidy(rows, len(header.names), tidy.path, self.tally, strict=self.strict)
        self._store(_read_csv(tidy, ",", header, True, 8 * MAX_LINE_CHARACTERS), header)

    def _search(self, rows: Iterator[delimited.Record], seen: list[Header]) -> int:
        """The header's row, or 0. Every row tried joins `seen`, so the header is last."""
        for number, cells in islice(rows, self.options.header_row or MAX_HEADER_ROW):
            if number == 1 and cells in (delimited.UNDECODABLE, delimited.TOO_LONG):
                raise InputError(f"line 1 {cells}")
            if not isinstance(cells, str) and self.options.header_row in (None, number):
                seen.append(self._header(cells))
                if not seen[-1].missing:
                    return number
            if cells == delimited.TOO_LONG:
                break
        return 0

    def _text_header(self, text: delimited.TextFile) -> tuple[str, Header, int]:
        if preset := self.layout.presets.get(self.options.preset or ""):
            return self.options.separator or "\t", self._header(list(preset)), 0
        seen: list[Header] = []
        for separator in self.options.separator or delimited.SEPARATORS:
            with text.open() as file:
                if row := self._search(delimited.records(file, separator), seen):
                    return separator, seen[-1], row
        raise no_header(seen)

    def _workbook(self, path: Path) -> Cells:
        from fedkg.tables.workbook import read_sheets, sheet_records

        seen: list[Header] = []
        tables = {}
        for name, sheet in read_sheets(path, self.options.sheet).items():
            rows = sheet_records(sheet, self.options.decimal or ".")
            if row := self._search(rows, seen):
                tables[name] = seen[-1], row, rows
        if not tables:
            raise no_header(seen)
        if len(tables) > 1:
            raise InputError(f"the sheets {', '.join(map(repr, tables))} all hold data; choose with --sheet")
        [(name, (header, row, rows))] = tables.items()
        self._store_tidied(rows, header)
        return self._cells(header, sheet=name, header_row=row)


def _literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _read_csv(text: delimited.TextFile, separator: str, header: Header, skip: bool, longest: int) -> str:
    columns = ", ".join(f"c{position}: 'varchar'" for position in range(len(header.names)))
    return (
        f"read_csv({_literal(text.path)}, columns={{{columns}}}, header={skip}, delim={_literal(separator)},"
        f" compression='{'gzip' if text.gzipped else 'none'}', max_line_size={longest}, quote='\"',"
        " escape='\"', auto_detect=false, strict_mode=true, hive_partitioning=false)"
    )
