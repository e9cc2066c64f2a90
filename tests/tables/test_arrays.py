"""The quick ways to sort and number rows, against the plain ones."""

import numpy as np
import pytest

from fedkg.tables.arrays import find_hashes, sort_rows
from fedkg.tables.options import ReadOptions
from fedkg.tables.source import open_table
from fedkg.tasks.sales.data.reading import SALES


@pytest.mark.parametrize("rows", [0, 1, 100_000])
@pytest.mark.parametrize("major", [1, 2**59], ids=["narrow", "too wide to carry a row"])
def test_sorting_is_a_stable_argsort(rows, major):
    random = np.random.default_rng(0)
    ranks = random.integers(16, size=rows) * major + random.integers(5000, size=rows)
    expected = ranks.argsort(kind="stable")
    assert np.array_equal(sort_rows(ordered := ranks.copy()), expected)
    assert np.array_equal(ordered, ranks[expected])


@pytest.mark.parametrize("bits", [64, 40], ids=["spread", "the same leading bits"])
def test_every_hash_is_found(bits):
    random = np.random.default_rng(0)
    known = random.integers(2**bits, size=5000, dtype=np.uint64)
    wanted = random.integers(len(known), size=100_000)
    assert np.array_equal(find_hashes(known, known[wanted]), wanted)


def test_ids_with_equal_hashes_stay_apart(save):
    ids = ["é", "b", "long", "a", "", "b", "z", "é"]
    file = save("series_id,date,sales\n" + "".join(f"{each},2024-01-13,1\n" for each in ids))
    with open_table(file, SALES, ReadOptions()) as cells:
        cells.database.execute("create macro hash(word) as length(word)::ubigint")
        assert len(set(cells.fetch("hash(coalesce(c0, ''))")[0])) == 3
        words, codes = cells.texts("series_id")
    assert words.tolist() == ["a", "b", "long", "z", "é"]
    assert codes.tolist() == [4, 1, 2, 0, -1, 1, 3, 4]
