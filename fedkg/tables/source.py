"""Opens a file, folder, query or data frame as `Cells`. Every table that fedkg reads comes in here.

Each kind of source gives a header and a stream of Arrow tables; all that follows is the same for every kind.
Nothing is written to disk, so no copy of the data can outlive the process.
"""

import codecs
import gzip
import io
import logging
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkg.errors import InputError
from fedkg.tables import database, delimited, geo
from fedkg.tables.archive import unzipped
from fedkg.tables.cells import Cells
from fedkg.tables.limits import MAX_FILE_BYTES, MAX_HEADER_ROW
from fedkg.tables.location import Part, Url, as_url, find_parts
from fedkg.tables.options import ReadOptions
from fedkg.tables.parts import read_parts
from fedkg.tables.schema import Header, NoHeader, Schema, no_header
from fedkg.tables.stats import ReadStats
from fedkg.tables.typed import as_numpy, join_cells, read_frame, scalar
from fedkg.tables.workbook import read_sheets

_log = logging.getLogger(__name__)


@contextmanager
def open_table(source: Any, schema: Schema, options: ReadOptions, *, strict: bool = True) -> Iterator[Cells]:
    """Faults met while the table is open carry its name. Unless `strict`, nothing is detected."""
    url = as_url(source)
    name = str(source) if isinstance(source, str | PathLike) else "the data frame"
    if not strict and not (options.columns and options.decimal and (options.date_format or not schema.dated)):
        raise InputError(f"{name}: its formats are not settled; register the data set first")
    loader = _Loader(schema, options, strict)
    with _naming(name):
        yield loader.query(url) if url else loader.open(source)
    if loader.stats.set_aside:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in loader.stats.set_aside.items())
        _log.warning("%s: rows set aside (%s)", name, reasons)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise  # Arrow's is an ArrowException too, but no fault of the file's.
    except NoHeader as error:
        raise NoHeader(f"{name}: {error}", error.candidates) from None
    except (InputError, EOFError, BadZipFile, zlib.error, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"{name}: {str(error).splitlines()[0]}") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {str(error.strerror or error).splitlines()[0]}") from None


@dataclass
class _Loader:
    schema: Schema
    options: ReadOptions
    strict: bool
    stats: ReadStats = field(default_factory=ReadStats)
    tried: list[Header] = field(default_factory=list)
    constants: dict[str, str] = field(default_factory=dict)
    """Columns that a part's folders give to all its rows."""

    def open(self, source: Any) -> Cells:
        if not isinstance(source, str | PathLike):
            self._refuse_query()
            return self.arrow(read_frame(source, self.options.decimal))
        if (parts := find_parts(Path(source))) is None:
            return self.file(Path(source))
        return read_parts(parts, self._part, self.options, strict=self.strict)

    def _part(self, part: Part, options: ReadOptions) -> Cells:
        with _naming(part.name):
            cells = replace(self, options=options, tried=[], constants=part.constants).file(part.path)
        self._limit(self.stats.rows)
        return cells

    def query(self, url: Url) -> Cells:
        def limited(blocks: Iterable[pa.Table], rows: int = 0) -> Iterator[pa.Table]:
            for block in blocks:
                self._limit(rows := rows + len(block))
                yield block

        with database.run_query(url, self.options) as (names, blocks):
            if not (header := self._header(names)):
                raise no_header(self.tried)
            return self._collect(header, limited(blocks))

    def _refuse_query(self) -> None:
        if self.options.query and not self.schema.companion:
            raise InputError("not a database, so --query does not apply; give another table's as URL#QUERY")

    def file(self, path: Path) -> Cells:
        if path.is_char_device():
            raise InputError("a device, not a file")
        self._limit(0, path.stat().st_size)
        with path.open("rb") as opened:
            file: Any = opened if opened.seekable() else io.BytesIO(opened.read())
            file = file if self.schema.header else unzipped(file)
            magic = (start := file.read(len(database.SQLITE_MAGIC)))[:4]
            file.seek(0)
            if start == database.SQLITE_MAGIC and not self.schema.header:
                return self.query(Url("sqlite", f"/{path}", ""))
            self._refuse_query()
            # Without a header, the first bytes are some user's id.
            if self.schema.header or magic not in (b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                return self._text(gzip.open(file) if magic.startswith(b"\x1f\x8b\x08") else file)
            if magic == b"\xd0\xcf\x11\xe0":
                raise InputError("an xls or password-protected workbook; save it as plain xlsx or CSV")
            return self._parquet(file) if magic == b"PAR1" else self._workbook(file)

    def arrow(self, table: pa.Table) -> Cells:
        if not (header := self._header(table.column_names)):
            raise no_header(self.tried)
        return self._collect(header, [table])

    def _parquet(self, file: IO[bytes]) -> Cells:
        import pyarrow.parquet  # slow to import

        try:
            parquet = pyarrow.parquet.ParquetFile(file)
            self._limit(parquet.metadata.num_rows)
            return self.arrow(geo.from_geoparquet(parquet.read(), parquet.schema))
        except MemoryError:
            raise
        except pa.ArrowException as error:
            raise InputError(f"not readable as Parquet: {error}") from None

    def _workbook(self, file: IO[bytes]) -> Cells:
        found = {}
        for name, rows in read_sheets(file, self.options, self.strict):
            headers = ((at, self._header(rows[at])) for at in self._header_rows(len(rows)))
            if first := next(((at + 1, header, rows) for at, header in headers if header), None):
                found[name] = first
        if len(found) != 1:
            several = f"the sheets {', '.join(map(repr, found))} all hold data; choose with --sheet"
            raise InputError(several) if found else no_header(self.tried)
        [(name, (top, header, rows))] = found.items()
        records = [delimited.fit(cells, header.width) for cells in rows[top:]]
        for number, record in enumerate(records, top + 1):
            if isinstance(record, str):
                self._reject(number, record)
        kept = [cells for cells in records if cells and isinstance(cells, list)]
        columns = {str(at): [cells[at] or None for cells in kept] for at in range(header.width)}
        return self._collect(header, [pa.table(columns)], sheet=name, header_row=top)

    def _text(self, binary: Any) -> Cells:
        # Counting lines first is far quicker than parsing too many of them.
        lines = 0
        while self.strict and (block := binary.read(1 << 20)):
            lines += int(np.count_nonzero(np.frombuffer(block, "u1") == ord("\n"))) or block.count(b"\r")
            self._limit(lines - 1, binary.tell())
        binary.seek(0)
        start = binary.read(1000)
        binary.seek(0)
        if geo.is_json(start) and not self.schema.header:
            return self._geojson(binary.read().decode(errors="strict" if self.strict else "replace"))
        encoding = _encoding(self.options.encoding or self.schema.encoding)
        file = io.TextIOWrapper(binary, encoding, delimited.MARK)
        head = [line for _ in range(2 * MAX_HEADER_ROW) if (line := delimited.read_line(file))]
        header, separator, row, top = self._text_header([line.replace("\ufeff", "") for line in head])
        blocks = delimited.read_blocks(file, head, top, separator, header.width, self._reject)
        return self._collect(header, blocks, encoding=encoding, separator=separator, header_row=row)

    def _geojson(self, text: str) -> Cells:
        features = geo.Features(text, self.options.decimal)
        if self.strict and None in features.rows:
            raise InputError(f"item {features.rows.index(None) + 1:,} is not a GeoJSON feature")
        # Rows decide which properties there are, so a job takes the names from the registration.
        settled = (part for title in self.options.columns.values() for part in title.split("+"))
        names = features.names() if self.strict else sorted(set(settled) - set(self.constants))
        if not (header := self._header(names)):
            raise no_header(self.tried)
        wanted = {header.names[at] for found in header.columns().values() for at in found}
        return self._collect(header, [features.table(names, {n for n in names if n.strip() in wanted})])

    def _text_header(self, lines: list[str]) -> tuple[Header, str, int, int]:
        """The header, its separator, and its first and last line. The first line that fits is taken."""
        if self.schema.header and (header := self._header(self.schema.header)):
            return header, self.options.separator or "\t", 0, 0
        for at in self._header_rows(len(lines)):
            for separator in self.options.separator or delimited.SEPARATORS:
                cells, used = delimited.parse_record(lines[at:], separator)
                if at == 0 and cells in (delimited.UNDECODABLE, delimited.TOO_LONG):
                    raise InputError(f"line 1 {cells}")
                if isinstance(cells, list) and (header := self._header(cells)):
                    return header, separator, at + 1, at + used
        raise no_header(self.tried)

    def _header_rows(self, rows: int) -> list[int]:
        return [at for at in range(min(rows, MAX_HEADER_ROW)) if self.options.header_row in (None, at + 1)]

    def _header(self, cells: Iterable[str]) -> Header | None:
        header = Header(cells, self.schema, self.options, detect=self.strict, constants=self.constants)
        self.tried.append(header)
        # At a job, a wide table may have lost its last unit's column.
        narrow = header.width < self.schema.min_columns or (
            self.strict and self.schema.spread and not header.spread
        )
        return None if header.missing or narrow else header

    def _reject(self, line: int, fault: str) -> None:
        if self.strict:
            raise InputError(f"line {line:,} {fault}")
        self.stats.rows += 1
        self.stats.set_aside["malformed row"] += 1

    def _limit(self, rows: int, size: int = 0) -> None:
        """No limit holds at a job, where a refusal would depend on a single row."""
        if self.strict and rows > self.schema.max_rows:
            raise InputError(f"more than {self.schema.max_rows:,} rows")
        if self.strict and size > MAX_FILE_BYTES:
            raise InputError(f"larger than {MAX_FILE_BYTES // 10**9} GB when unpacked")

    def _collect(self, header: Header, blocks: Iterable[pa.Table], **formats: Any) -> Cells:
        """Keep the wanted columns of the rows that are not empty."""
        wanted = header.columns()
        read = sorted({at for found in wanted.values() for at in found}.union(header.spread))
        names = [header.names[at] for at in read]
        own = [at for at in read if at < header.width]
        table = pa.concat_tables(
            self._without_header(_non_empty(each).select(own), names[: len(own)]) for each in blocks
        )
        for at in read[len(own) :]:
            table = table.append_column(str(at), pa.repeat(scalar(header.constants[at]), len(table)))
        self._limit(len(table))
        self.stats.rows += len(table)
        self.stats.ignored_columns = tuple(n for at, n in enumerate(header.names) if n and at not in read)
        joiners = {each.name: each.joiner for each in self.schema.fields}
        columns = {
            ours: join_cells(
                [table[read.index(at)] for at in found], joiners.get(ours, "/"), self.options.decimal
            )
            for ours, found in wanted.items()
        }
        titles = {ours: "+".join(header.names[at] for at in found) for ours, found in wanted.items()}
        options = self.options.model_copy(update=formats | {"columns": dict(titles)})
        cells = Cells(columns, titles, options, self.stats, self.strict, np.ones(len(table), bool))
        cells.spread = [(header.names[at], table[bisect_left(read, at)]) for at in header.spread]
        return cells

    def _without_header(self, block: pa.Table, names: list[str]) -> pa.Table:
        """Files that were pasted together, and printed reports, repeat their header among the rows."""
        if len(names) < 2 or not all(kind in (pa.string(), pa.large_string()) for kind in block.schema.types):
            return block
        # Nearly every block is cleared by one search of a column's bytes.
        if not any(names[0].encode() in bytes(each.buffers()[2] or b"") for each in block[0].chunks):
            return block
        repeats = np.ones(len(block), bool)
        for column, name in zip(block.columns, names, strict=True):
            if not repeats.any():
                return block
            same = pc.equal(pc.ascii_trim(column, " "), scalar(name).cast(column.type))
            repeats &= as_numpy(pc.and_kleene(same, pc.is_valid(column)).combine_chunks())
        if not (count := int(repeats.sum())):
            return block
        self.stats.rows += count
        self.stats.set_aside["repeated header"] += count
        return block.filter(pa.array(~repeats))


def _non_empty(block: pa.Table) -> pa.Table:
    if not all(column.null_count for column in block.columns):
        return block
    return block.filter(reduce(pc.or_, map(pc.is_valid, block.columns)))


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        encoding = codecs.lookup(name).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise InputError(f"--encoding {name}: no such text encoding") from None
    if encoding.startswith(("iso2022", "utf-7", "hz")):
        raise InputError(
            f"--encoding {name} lets one row change how the next is read; save the file as UTF-8"
        )
    return encoding
