import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkg.errors import InputError
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data import tables as data

CATALOG = Catalog(
    np.array(["007", "7", "é"], object),
    np.array([10, 10.001, 0]),
    np.array([20, 20, 179.9999]),
    np.array([0, -1, 0], np.int32),
    ("Bar",),
)
PACKED = CATALOG.pack()


def test_equal_catalogues_give_equal_bytes(save):
    file = save("ID;Lat;Lon;Category\né;0;179,9999;Bar\n7;10,001;20;\n007;10;20;Bar\n7;11;20;\nlost;;;Zoo")
    assert data.pack_public(file) == PACKED == Catalog.unpack(PACKED).pack()


def test_rows_match_by_id_and_then_within_the_radius():
    rows = {
        ("7", 10, 20): 1,
        ("own", 10.0004, 20): 0,
        ("own", 10.0006, 20): 1,
        ("own", 10.0005, 20): -1,
        ("own", 0, -179.9999): 2,
        ("own", np.nan, np.nan): -1,
    }
    assert CATALOG.match(*zip(*rows, strict=True)).tolist() == list(rows.values())


def test_an_overpass_answer_is_a_catalogue(save):
    catalog = Catalog.unpack(data.pack_public(save("@id\t@lat\t@lon\tamenity\n12\t48.851\t2.301\tcafe\n")))
    assert [list(cells) for cells in catalog.columns().values()] == [["12"], [48.851], [2.301], ["cafe"]]


def test_the_match_rate(save):
    rows = "".join(f"u,{row},2024-01-13\n" for row in ("7,10,20", "007,50,20", "own,10,20", "far,11,20"))
    facts = data.describe(data.read(save("user,poi,lat,lon,time\n" + rows)), CATALOG)["catalog"]
    assert (facts["match_rate"], facts["rows_by_position"], facts["rows_by_id_over_1_km_away"]) == (
        0.75,
        1,
        1,
    )


@pytest.mark.parametrize(
    "packed",
    [
        b"",
        PACKED[:40],
        PACKED[:13] + struct.pack("<HQ", 2, 3) + PACKED[23:],
        PACKED[:13] + struct.pack("<HQ", 1, 2**60) + PACKED[23:],
        replace(CATALOG, ids=np.array(["a", "a", "b"], object)).pack(),
        replace(CATALOG, latitude=np.array([0, np.nan, 0])).pack(),
        replace(CATALOG, category=np.array([0, 1, 0])).pack(),
        PACKED + b"\xff",
        PACKED + b"\0" * 200_000,
    ],
    ids=range(9),
)
def test_unsound_bytes_are_refused(packed):
    with pytest.raises(InputError):
        Catalog.unpack(packed)


@settings(derandomize=True)
@given(st.integers(0, len(PACKED)), st.integers(0, 3), st.binary(max_size=3))
def test_changed_bytes_are_refused_or_mean_what_they_say(at, removed, added):
    packed = PACKED[:at] + added + PACKED[at + removed :]
    try:
        catalog = Catalog.unpack(packed)
    except InputError:
        return
    assert catalog.pack() == packed
