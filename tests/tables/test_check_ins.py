import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.tasks.poi.data import tables as data
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.data.reading import read_requests

HEADER = "user_id,poi_id,timestamp,latitude,longitude"
INSTANT = int(datetime.datetime(2024, 3, 25, 18, 5, tzinfo=datetime.UTC).timestamp())


@pytest.fixture
def read_times(save):
    def read(*times, title="timestamp", offset=None, **options):
        header = HEADER.replace("timestamp", title) + (",timezoneOffset" if offset else "")
        rows = [f'u{at},p,"{time}",1,2' + (f",{offset}" if offset else "") for at, time in enumerate(times)]
        table = data.read(save("\n".join([header, *rows])), ReadOptions(**options))
        return table.time.tolist(), [None if np.isnan(each) else each / 3600 for each in table.utc_offset]

    return read


@pytest.mark.parametrize(
    ("written", "hours"),
    [
        ("2024-03-25T18:05:00Z", None),
        ("2024-03-25 18:05:00.250+00:00", None),
        ("2024-03-25 18:05:00 UTC", None),
        ("2024-03-25T23:35:00+05:30", 5.5),
        ("2024-03-25T14:35:00-03:30", -3.5),
        ("2024-03-25 14:05-0400", -4),
        ("Mon Mar 25 18:05:00 +0000 2024", None),
        ("Mon, 25 Mar 2024 19:05:00 +0100", 1),
        ("3/25/2024 6:05 PM", None),
        ("25.03.2024 18:05", None),
        ("25 MARCH 2024, 18:05", None),
        (INSTANT, None),
        (INSTANT * 1000 + 999, None),
    ],
)
def test_spellings_of_one_instant(read_times, written, hours):
    assert read_times(written) == ([INSTANT], [hours])


def test_day_and_month_are_never_guessed(read_times):
    with pytest.raises(InputError, match="--date-format %d/%m/%Y or --date-format %m/%d/%Y"):
        read_times("01/04/2024 18:05", "02/04/2024 18:05")
    april = [INSTANT + 7 * 86400]
    assert read_times("01/04/2024 18:05", date_format="%d/%m/%Y")[0] == april
    assert read_times("04/01/2024 18:05", date_format="%m/%d/%Y %H:%M")[0] == april
    assert read_times("2024-01-04 18:05:00", date_format="%Y-%d-%m")[0] == april
    assert read_times("01/04/2024 18:05", "25/03/2024 18:05")[0] == [*april, INSTANT]
    with pytest.raises(InputError, match="is not a date"):
        read_times("25/03/2024", "03/25/2024")


@pytest.mark.parametrize(
    "written",
    ["2024-02-30", "2024-03-25 18:05:00 EST", "2024-03-25 18:05 PM", "0001-01-01", "infinity", "45376"],
)
def test_unreadable_times(read_times, written):
    with pytest.raises(InputError, match=f"data row 2, user_id 'u1': timestamp '{written}'"):
        read_times("2024-03-25", written)


def test_daylight_saving(read_times):
    utc = read_times("2024-03-31T00:30:00Z", "2024-03-31T01:30:00Z", timezone="Europe/Paris")
    assert utc[1] == [1, 2]
    assert read_times("2024-03-31 01:30", "2024-03-31 03:30", timezone="Europe/Paris") == utc
    assert read_times("2024-03-31 01:30", "2024-03-31 03:30", offset="Europe/Paris") == utc
    assert (
        read_times("2024-03-31 00:30", "2024-03-31 01:30", title="utc_time", timezone="Europe/Paris") == utc
    )
    with pytest.raises(InputError, match="no such zone"):
        read_times("2024-03-31", timezone="../Paris")


def test_an_offset_column(read_times):
    assert read_times("2024-03-25 18:05", offset="-240") == ([INSTANT], [-4])
    assert read_times("2024-03-25 14:05:00+00:00", title="local_time", offset="-04:00") == ([INSTANT], [-4])
    with pytest.raises(InputError, match="minutes"):
        read_times("2024-03-25 18:05", offset="-4")


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frame_keeps_its_local_clock(library):
    time = datetime.datetime.fromtimestamp(INSTANT, ZoneInfo("Asia/Tokyo"))
    table = data.read(
        library.DataFrame({"user": [1], "venue": [2], "time": [time], "lat": [1.0], "lng": [2.0]})
    )
    assert (list(table.users), list(table.time), list(table.utc_offset)) == (["1"], [INSTANT], [9 * 3600])


def test_date_and_time_in_two_columns(save):
    table = data.read(save("User,Place,Date,Time,Lat,Lon\nu,p,25/03/2024,18:05,1,2"))
    assert list(table.time) == [INSTANT]


MESSY = f"""{HEADER},category
b,q,2024-03-25T10:00:00Z,0,0,Bar
a,p,2024-03-25T11:00:00Z,1.5,2,BAR
a,p,2024-03-25T11:00:00Z,1.5,2,BAR
a,r,2024-03-25T11:00:00Z,-1,-1,Bar
a,p,2024-03-24T11:00:00Z,1.6,2,
c,r,2024-03-26T11:00:00Z,,,Zoo
,s,2024-03-27T11:00:00Z,1,2,Bar
"""


def test_everything_odd_is_counted(save, caplog):
    table = data.read(save(MESSY))
    assert list(table.place_ids[table.place]) == ["p", "p", "r", "q", "r"]
    assert table.categories == ("Bar", "Zoo")
    facts = data.describe(table)
    assert (facts["rows"], facts["kept"], facts["units"]) == (7, 5, 3)
    assert (facts["first"], facts["last"]) == ("2024-03-24T11:00:00Z", "2024-03-26T11:00:00Z")
    assert facts["set_aside"] == {"blank user_id": 1, "duplicate": 1}
    assert facts["noted"]["unknown coordinates"] == 3
    assert facts["noted"]["places with several coordinates"] == 1
    assert "duplicate: 1" in caplog.text


def test_forgetting_leaves_no_trace(save):
    table = data.without(data.read(save(MESSY)), {"b", "c"}.__contains__)
    assert (list(table.users), list(table.place_ids), table.categories) == (["a"], ["p", "r"], ("Bar",))


def test_select_and_concatenate_undo_each_other(save):
    table = data.read(save(MESSY))
    odd = np.arange(len(table)) % 2 == 1
    joined = CheckIns.concatenate([table.select(odd), table.select(~odd)])
    assert repr(joined.columns()) == repr(table.columns())


def test_a_history_may_be_empty(save):
    table = data.read(save(HEADER))
    assert (len(table), list(table.starts), data.describe(table)["first"]) == (0, [0], None)


def test_named_columns(save):
    file = save("Card,user,poi_id,timestamp,lat,lon\nc,u,p,2024-03-25,1,2")
    assert list(data.read(file, ReadOptions(columns={"user_id": "card"})).users) == ["c"]
    for columns, cause in [
        ({"user_id": "Cart"}, "no column 'Cart'"),
        ({"who": "Card"}, "choose from user_id"),
    ]:
        with pytest.raises(InputError, match=cause):
            data.read(file, ReadOptions(columns=columns))


def test_requests_stay_as_given_under_the_options_of_the_history(save):
    options = ReadOptions(preset="snap", columns={"poi_id": "Shop"})
    requests = read_requests(save("user_id,timestamp\nb,25.03.2024 18:05\na,2024-03-25T19:05+01:00"), options)
    assert list(requests.user_id) == ["b", "a"]
    assert list(requests.timestamp) == ["25.03.2024 18:05", "2024-03-25T19:05+01:00"]
    assert list(requests.time) == [INSTANT, INSTANT]
    with pytest.raises(InputError, match="blank"):
        read_requests(save("user_id,timestamp\nb,"))
