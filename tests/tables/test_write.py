import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkg.tables.write import unguard, write_csv
from fedkg.tasks.sales.data import tables as data


def written(values):
    write_csv({"value": values}, file := io.StringIO())
    return [cell for [cell] in csv.reader(io.StringIO(file.getvalue(), newline=""))][1:]


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1"])
def test_formulas_become_text(formula):
    assert written([formula]) == [f"'{formula}"]


def test_ordinary_cells_are_unchanged():
    cells = ["007", "-12", "+49", "-1.5e3", "a=b", "'tis", "'-5", "a,b", "a\r=1"]
    assert written(cells) == cells
    assert written(np.array([-0.1, np.nan], np.float32)) == ["-0.1", ""]
    assert written([None, -3]) == ["", "-3"]


@settings(derandomize=True)
@given(st.lists(st.text("'=-+@1.e,\"\n\r\t")))
def test_guarding_can_be_undone(cells):
    assert list(map(unguard, written(cells))) == cells


def test_the_reader_gets_the_ids_back(tmp_path):
    ids = sorted(["=1+1", "'=1+1", "-x", "-5", "'-5", "a\nb", '"'])
    write_csv({"series_id": ids, "date": ["2024-01-13"] * 7, "sales": [-1] * 7}, file := tmp_path / "out.csv")
    assert list(data.read(file).series) == ids
