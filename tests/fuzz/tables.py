"""Users' tables, with their layouts, dates and numbers, as text, gzip, Parquet and workbooks.

A table is understood or refused in one line. Once it is registered, no later row may stop a job.
"""

import gzip
import io
import json
import zipfile

import openpyxl
import polars

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.task.registry import get_task
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.reading import read_requests
from fedkg.tasks.sales.data.reading import read_future
from fuzz.cases import as_bytes, building, spliced

CHECK_IN = ["user_id", "poi_id", "timestamp", "latitude", "longitude", "category", "tz_offset_min"]
SALE = ["series_id", "date", "sales", "price"]
TIMES = [
    "2024-01-13T23:00:00-05:00",
    "2024-01-13 10:00:00.5Z",
    "13/01/2024 9:30 pm",
    "Tue Apr 03 18:00:09 +0000 2012",
    "1705100000",
    "13 Jan 2024",
]
NUMBERS = ["1,234.5", "(12)", "$3", "5%", "1e3", "NA"]


def _text(rows, separator):
    return b"".join(as_bytes(separator, {}).join(as_bytes(cell, {}) for cell in row) + b"\n" for row in rows)


def _parquet(rows):
    columns = {name: [row[at] for row in rows[1:]] for at, name in enumerate(rows[0])}
    polars.DataFrame(columns, strict=False).write_parquet(file := io.BytesIO(), compression="uncompressed")
    return file.getvalue()


def _workbook(rows, splices):
    """The splices go into the sheet, where the archive's checksums would otherwise stop them."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(sound := io.BytesIO())
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            archive.writestr(name, spliced(source.read(name), splices if "sheet1" in name else []))
    return file.getvalue()


def _contents(case):
    rows, splices = case["rows"], case.get("splices", [])
    match case.get("form"):
        case "workbook":
            return _workbook(rows, splices)
        case "parquet":
            return spliced(_parquet(rows), splices)
        case "gzip":
            return spliced(gzip.compress(_text(rows, ","), mtime=0), splices)
    return spliced(_text(rows, case.get("separator", ",")), splices)


class Target:
    def __init__(self, folder):
        self.path = folder / "table"

    def seeds(self):
        def visits(time, zone="60"):
            rows = [["a", "p", time, "48.1", "11.5", "Bar", zone], ["b", "q", time, "-1", "2", "", ""]]
            return {"read": "poi", "rows": [CHECK_IN, rows[0]], "later": rows[1:]}

        def sales(number, dates=("2024-01-13", "2024-01-14")):
            rows = [["x", date, number, number] for date in dates]
            return {"read": "sales", "rows": [SALE, *rows], "later": [["y", dates[0], number, '"a"']]}

        typed = {"read": "sales", "rows": [SALE, ["x", "2024-01-13", 3, 2.5], ["x", "2024-01-20", 4, None]]}
        german = {"decimal": ",", "date_format": "%d.%m.%Y", "encoding": "cp1252", "frequency": "monthly"}
        shops = [["Report"], [], ["Store", "Item", "Day", "Weekly_Sales"], ["1", "milk", "45300", "2"]]
        snap = [["1", "2010-10-19T23:55:27Z", "30.2", "-97.7", "22"]]
        return [
            *map(visits, TIMES),
            *map(sales, NUMBERS),
            visits("2024-03-31 02:30", "Europe/Paris") | {"options": {"timezone": "Asia/Tokyo"}},
            visits("1705100000000", "+05:30") | {"options": {"date_format": "unix-ms"}, "separator": "\t"},
            sales("1.234,5", ("01.01.2024", "01.02.2024")) | {"options": german, "separator": ";"},
            *(typed | {"form": form, "splices": [[600, 0, ""]]} for form in ("workbook", "parquet", "gzip")),
            {
                "read": "sales",
                "rows": shops,
                "options": {"date_format": "excel", "columns": {"unit": "Store"}},
            },
            sales("2", ("2024-01-13 09:30", "2024-01-13")) | {"options": {"orders": True}},
            sales("-", ("3", "9")) | {"options": {"start_date": "2024-01-01", "frequency": "weekly"}},
            {"read": "sales", "rows": [["sku", "Jan-25", "Feb-25"], ["x", "1", ""], ["Total", "1", "0"]]},
            {"read": "poi", "rows": snap, "separator": "\t", "options": {"preset": "snap"}},
            {"read": "catalog", "rows": [["id", "lat", "lng", "category"], ["p", "1.5", "2", "Café"]]},
            {
                "read": "requests",
                "rows": [["user_id", "timestamp"], ["a", TIMES[0]]],
                "splices": [[0, 0, ""]],
            },
            {"read": "future", "rows": [["series_id", "date", "promo"], ["x", "2024-01-15", "yes"]]},
        ]

    def check(self, case):
        with building():
            read, contents = getattr(self, f"_read_{case['read']}"), _contents(case)
            options = ReadOptions.parse(case.get("options", {}))
            plain = not case.keys() & {"form", "splices"}
            later = _text(case.get("later", []), case.get("separator", ",")) if plain else b""
        self.path.write_bytes(contents)
        try:
            table = read(options)
        except InputError as error:
            assert "\n" not in str(error)
            return
        if case["read"] in ("poi", "sales"):
            data = get_task(case["read"])
            json.dumps(data.describe(table), allow_nan=False)
            registered = ReadOptions.parse(table.options.model_dump(mode="json"))
            assert len(data.read(self.path, registered, strict=False)) == len(table)
            self.path.write_bytes(contents + later)
            data.read(self.path, registered, strict=False)

    def _read_poi(self, options):
        return get_task("poi").read(self.path, options)

    def _read_sales(self, options):
        return get_task("sales").read(self.path, options)

    def _read_catalog(self, options):
        packed = get_task("poi").pack_public(self.path, options)
        try:
            return Catalog.unpack(packed)
        except InputError as error:
            raise AssertionError("a catalogue that was packed cannot be opened") from error

    def _read_requests(self, options):
        return read_requests(self.path, options)

    def _read_future(self, options):
        return read_future(self.path, options)
