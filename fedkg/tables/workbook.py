"""A workbook's sheets, as rows of text."""

import zipfile
from collections.abc import Iterator
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum

from fedkg.errors import InputError
from fedkg.tables.limits import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES
from fedkg.tables.names import shown
from fedkg.tables.options import ReadOptions
from fedkg.tables.typed import spell


def read_sheets(file: IO[bytes], options: ReadOptions, strict: bool) -> Iterator[tuple[str, list[list[str]]]]:
    try:
        if strict and sum(each.file_size for each in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"larger than {MAX_WORKBOOK_BYTES // 10**9} GB when unpacked; save it as CSV")
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if options.sheet not in (None, *names):
            raise InputError(f"no sheet {shown(options.sheet or '')} among {', '.join(map(shown, names))}")
        for name in [options.sheet] if options.sheet else names:
            yield name, _rows(book.get_sheet_by_name(name, load_merged_cells=True), options.decimal, strict)
    except (zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"not a readable xlsx workbook ({error}); save the table as CSV") from None


def _rows(sheet: Any, decimal: str | None, strict: bool) -> list[list[str]]:
    bottom, right = sheet.end or (0, 0)
    if strict and (bottom + 1) * (right + 1) > MAX_SHEET_CELLS:
        raise InputError(f"sheet {shown(sheet.name)} spans more than {MAX_SHEET_CELLS:,} cells")
    # Counted from the sheet's corner, so that no row's content can shift another's cells.
    stored = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [[c.value if isinstance(c, CellError) else spell(c, decimal) for c in row] for row in stored]
    # A cell merged downwards, such as a shop's name beside its dates, is part of each of those rows.
    for (top, left), (end, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : end + 1] if left <= right else []:
            row[left] = row[left] or rows[top][left]
    return rows
