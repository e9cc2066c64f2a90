import gzip
import io
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest

from fedkg.errors import InputError
from fedkg.tables import limits
from fedkg.tables.options import ReadOptions
from fedkg.tables.source import open_table
from fedkg.tasks.sales.data import tables as data
from fedkg.tasks.sales.data.columns import history_schema
from fedkg.tasks.sales.data.options import SalesOptions

HEADER = "series_id,date,sales"
ROW = "a,2024-01-13,1\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + ",x" * limits.MAX_COLUMNS, "more than 10,000 columns"),
        (HEADER + "".join(f",x{at}" for at in range(501)), "the limit is 500"),
        (f"{HEADER}\n{'a' * limits.MAX_CELL_CHARACTERS}{ROW}", "longer than 10,000"),
        (f"{HEADER}\n{'a' * limits.MAX_LINE_CHARACTERS}{ROW}", "line 2 is longer"),
        ("a" * 2 * limits.MAX_LINE_CHARACTERS, "line 1 is longer"),
    ],
    ids=["columns", "further columns", "cell", "line", "header"],
)
def test_text_past_a_limit(save, text, cause):
    with pytest.raises(InputError, match=cause):
        data.read(save(text))


def test_rows_past_the_limit_are_refused_except_at_a_job(save):
    text, small = f"{HEADER}\n{ROW * 11}", replace(history_schema(SalesOptions()), max_rows=10)
    settled = data.read(save(f"{HEADER}\n{ROW}")).options
    for source in (save(text), save(gzip.compress(text.encode())), pd.read_csv(save(text))):
        with pytest.raises(InputError, match="more than 10 rows"), open_table(source, small, ReadOptions()):
            pass
        # A refusal would tell the coordinator something about the data.
        with open_table(source, small, settled, strict=False) as cells:
            assert len(cells) == 11


def test_a_huge_file_is_refused_unread(save):
    with (file := save(HEADER)).open("ab") as sparse:
        sparse.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than 64 GB"):
        data.read(file)


@pytest.mark.parametrize("cell", ["AZ500000", "XFD1048576"])
def test_a_stray_cell_far_out_in_a_sheet(save, cell):
    book = openpyxl.Workbook()
    book.active.append(HEADER.split(","))
    book.active[cell] = "stray"
    book.save(file := io.BytesIO())
    with pytest.raises(InputError, match="cells"):
        data.read(save(file.getvalue()))


def test_long_cells_do_not_stop_a_job(save):
    settled = data.read(save(f"{HEADER}\n{ROW}")).options
    file = save(f"{HEADER}\n{ROW}" + "".join(f"{at}{'b' * 200_000}{ROW}" for at in range(50)))
    table = data.read(file, settled, strict=False)
    assert (table.series.tolist(), table.stats.set_aside) == (["a"], {"unusable series_id": 50})
