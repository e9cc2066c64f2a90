"""However a table was saved, it reads like the clean one, or is refused with the cause."""

import datetime
import gzip
import io
import os
import threading

import openpyxl
import pandas as pd
import polars as pl
import pytest

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.tasks.sales.data import tables as data

CLEAN = """series_id,date,sales,price,shop_type
007,2024-01-13,1234.5,2.5,café
007,2024-01-14,-3,,café
7,2024-01-13,,10.25,mall
"""
EXPECTED = {
    "series_id": ["007", "007", "7"],
    "date": ["2024-01-13", "2024-01-14", "2024-01-13"],
    "sales": ["1234.5", "-3", ""],
    "price": ["2.5", "", "10.25"],
    "shop_type": ["café", "café", "mall"],
}
HEADER, *ROWS = CLEAN.splitlines()
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2).rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\xa0234"),
    "accounting": CLEAN.replace("1234.5", '"$1,234.50"').replace(",-3", ",(3)"),
    "title": "Sales, January\n\n" + CLEAN,
    "empty rows": "\n".join([HEADER, "", ROWS[0], "  ", *ROWS[1:], ",,,,", ""]),
    "total": CLEAN + "Total,,1231.5,,\n",
    "other names": "\n".join(["Store ,DATE,Weekly Sales,PRICE,shopType", *ROWS]),
    "row order": "\n".join([HEADER, *ROWS[::-1]]),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index column": "\n".join(["," + HEADER, *(f"{at},{row}" for at, row in enumerate(ROWS))]),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "day first": CLEAN.replace("2024-01-13", "13.01.2024").replace("2024-01-14", "14.01.2024"),
    "other digits": CLEAN.replace("1234", "\uff11\uff12\uff13\uff14"),
    "R's blanks": CLEAN.replace(",,", ",NA,"),
}


def content(source, **options):
    """The table's cells, checking that its stored options read it alike at a job."""
    table = data.read(source, ReadOptions(**options))
    again = data.read(source, ReadOptions.parse(table.options.model_dump_json()), strict=False)
    first, second = ({name: list(cells) for name, cells in each.columns().items()} for each in (table, again))
    assert first == second
    return first


@pytest.mark.parametrize("way", SAVED)
def test_text_files(save, way):
    assert content(save(SAVED[way])) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(save, encoding):
    file = save(CLEAN.encode(encoding))
    with pytest.raises(InputError, match=r"line \d .*--encoding"):
        data.read(file)
    assert content(file, encoding=encoding) == EXPECTED


def test_a_file_name_is_only_a_name(save, tmp_path):
    (tmp_path / "0-it's a.csv.gz").write_text("another file")
    assert content(save(CLEAN, "it's [a]*.csv.gz")) == EXPECTED


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert list(data.read(pipe).series) == ["007", "7"]


def test_parquet(save, tmp_path):
    file = tmp_path / "sales.parquet"
    pl.read_csv(save(CLEAN), schema_overrides={"series_id": pl.String, "date": pl.Date}).write_parquet(file)
    assert content(file) == EXPECTED


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


SHEET = [
    ["Sales in January"],
    HEADER.split(","),
    ["007", datetime.date(2024, 1, 13), 1234.5, 2.5, "café"],
    [],
    ["007", datetime.datetime(2024, 1, 14), -3, None, "café"],
    [7, "2024-01-13", None, "10.25", "mall"],
]


def test_a_workbook_gives_its_one_sheet_of_data(save):
    assert content(save(workbook(notes=[["Read me"]], sales=SHEET))) == EXPECTED
    two = save(workbook(north=SHEET[:3], south=SHEET))
    with pytest.raises(InputError, match="--sheet"):
        data.read(two)
    assert content(two, sheet="south") == EXPECTED


def test_an_id_merged_over_its_rows(save):
    book = openpyxl.load_workbook(io.BytesIO(workbook(sales=list(filter(None, SHEET)))))
    book["sales"].merge_cells("A3:A4")
    book.save(file := io.BytesIO())
    assert content(save(file.getvalue())) == EXPECTED


def test_a_spreadsheet_error_is_not_a_blank(save):
    with pytest.raises(InputError, match="#DIV/0!"):
        data.read(save(workbook(sales=[*SHEET, ["8", "2024-01-13", "#DIV/0!"]])))


def test_frames():
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"series_id": str}, parse_dates=["date"])
    assert content(frame) == EXPECTED
    assert content(frame.convert_dtypes().astype({"shop_type": "category"})) == EXPECTED
    assert content(frame.set_index(["series_id", "date"])) == EXPECTED
    polars = pl.read_csv(CLEAN.encode(), schema_overrides={"series_id": pl.Categorical, "date": pl.Date})
    assert content(polars) == content(polars.lazy()) == EXPECTED


def test_a_frame_keeps_whole_ids_truths_and_local_dates():
    midnight = pd.Timestamp("2024-01-13", tz="Asia/Tokyo")
    frame = pd.DataFrame({"store": [7, None], "date": midnight, "sales": 1, "promo": True})
    assert content(frame) == {"series_id": ["7"], "date": ["2024-01-13"], "sales": ["1"], "promo": ["1"]}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "empty"),
        (CLEAN.replace("sales", "takings"), "no column sales .*--column sales=YOURS"),
        (CLEAN.replace("price", "Sales"), "two columns are named"),
        (CLEAN + "8,2024-01-13,1", "line 5 has 3 cells"),
        (CLEAN + "8,2024-01-13,1,234,2,mall", "line 5 has 6 cells"),
        (CLEAN.replace("café", '"café', 1), "line 2 has a quotation mark"),
        ("series_id;date;sales\na;2024-01-13;1.234", "--decimal"),
        (CLEAN.replace("10.25", '"10,25"'), "price '10,25' is not a number"),
        (CLEAN.replace("1234.5", "1_0"), "is not a number"),
        (gzip.compress(CLEAN.encode())[:-9], "ended before"),
        (b"PAR1 but no more", "not readable as Parquet"),
        (b"PK\x03\x04 but no more", "not a readable xlsx"),
        (bytes(range(256)), "line 1|no column"),
    ],
)
def test_refusals_name_the_file_and_the_cause(save, saved, cause):
    file = save(saved)
    with pytest.raises(InputError, match=cause) as refusal:
        data.read(file)
    assert str(file) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_what_is_no_table(tmp_path):
    for source, cause in [
        (tmp_path / "none", "No such file"),
        (tmp_path, "no file with data"),
        ([1], "not list"),
    ]:
        with pytest.raises(InputError, match=cause):
            data.read(source)
