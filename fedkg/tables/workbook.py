"""A workbook's sheets, as rows of text."""

import datetime
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum

from fedkg.errors import InputError
from fedkg.tables.delimited import Record
from fedkg.tables.limits import MAX_SHEET_CELLS, MAX_WORKBOOK_BYTES
from fedkg.tables.names import shown


def read_sheets(path: Path, wanted: str | None) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(
                    f"larger than {MAX_WORKBOOK_BYTES // 10**9} GB when unpacked; save it as CSV"
                )
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if wanted is not None and wanted not in names:
            raise InputError(f"no sheet {shown(wanted)} among {', '.join(map(shown, names))}")
        return {
            name: book.get_sheet_by_name(name, load_merged_cells=True)
            for name in names
            if wanted in (None, name)
        }
    except (zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"not a readable xlsx workbook ({error}); save the table as CSV") from None


def sheet_records(sheet: Any, decimal: str) -> Iterator[Record]:
    bottom, right = sheet.end or (0, 0)
    if (bottom + 1) * (right + 1) > MAX_SHEET_CELLS:
        raise InputError(f"sheet {shown(sheet.name)} spans more than {MAX_SHEET_CELLS:,} cells")
    # Counted from the sheet's corner, so that no row's content can shift another's cells.
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A cell merged downwards, such as a shop's name beside its dates, belongs to each of those rows.
    for (top, left), (end, _) in sheet.merged_cell_ranges or []:
        for row in rows[top + 1 : end + 1] if left <= right else []:
            row[left] = rows[top][left]
    for number, row in enumerate(rows, 1):
        yield number, [_text(cell, decimal) for cell in row]


def _text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.datetime):
        # Times are stored as fractions of a day, and may fall just short of their second.
        return (cell + datetime.timedelta(milliseconds=min(cell.microsecond, 1))).isoformat()
    return cell.value if isinstance(cell, CellError) else str(cell)
