from types import SimpleNamespace

import pytest

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.task.context import Context
from fedkg.tasks.sales.data import tables as data
from fedkg.tasks.sales.data.reading import read_future


@pytest.fixture
def read(save):
    def read(*rows, header="series_id,date,sales", **options):
        return data.read(save("\n".join([header, *rows])), ReadOptions(**options))

    return read


@pytest.fixture
def read_column(read):
    def read_column(*cells, **options):
        rows = (f"a,2024-01-{day},1,{cell}" for day, cell in enumerate(cells, 11))
        return read(*rows, header="series_id,date,sales,Extra", **options)

    return read_column


def test_a_repeated_date_is_refused(read):
    with pytest.raises(InputError, match=r"series 'a' has a duplicate .*'2024-01-13'"):
        read("b,2024-01-13,1", "a,2024-01-13,1", "a,2024-01-13,1")


def test_an_unreadable_number_is_refused(read, read_column):
    with pytest.raises(InputError, match="series_id 'a', date '2024-01-14': sales 'many'"):
        read("a,2024-01-13,", "a,2024-01-14,many")
    with pytest.raises(InputError, match=r"series_id 'a', date '2024-01-13': Extra 'l'.*--text extra"):
        read_column("0", "1", "l")
    assert list(read_column("0", "1", "l", kinds={"extra": "text"}).texts["extra"]) == ["0", "1", "l"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0", "0", "0", "a"], ["0", "0", "0", "a"]),
        (["007", "12"], ["007", "12"]),
        (["13.01.2024", "14.01.2024"], ["13.01.2024", "14.01.2024"]),
        (["0", ""], ["0", ""]),
        (["Yes", "no"], [1, 0]),
        (["15%", "€2"], [0.15, 2]),
    ],
)
def test_types_of_further_columns(read_column, cells, expected):
    table = read_column(*cells)
    assert list(table.column("EXTRA", table.kinds["extra"])) == expected


@pytest.mark.parametrize(
    ("dates", "frequency"),
    [
        (["2024-01-05", "2024-01-06", "2024-01-20"], "daily"),
        (["2024-01-05", "2024-01-12", "2024-02-02"], "weekly"),
        (["2024-W01", "2024-W02"], "weekly"),
        (["2024-01-31", "2024-02-29", "2024-04-30"], "monthly"),
        (["Jan 2024", "Feb 2024"], "monthly"),
    ],
)
def test_frequency(read, dates, frequency):
    assert read(*(f"a,{date},1" for date in dates)).options.frequency == frequency


def test_a_series_of_two_columns_and_a_coarser_unit(read):
    rows = "2,x,2024-01-13,5,kg", "1,y,2024-01-13,4,kg", "1,x,2024-01-13,3,kg"
    assert read(*rows, header="store,item,date,sales,unit").unit is None
    table = read(*rows, header="store,item,date,sales,unit", columns={"unit": "store"})
    assert list(table.series) == ["1/x", "1/y", "2/x"]
    settings = SimpleNamespace(shared=[SimpleNamespace(name="promo", kind="number")])
    first, second = data.units(table, Context(settings=settings, public=None, seed=0))
    assert (first.id, list(first.rows["series"]), list(first.rows["sales"])) == ("1", [0, 1], [3, 4])
    assert "column.promo" not in second.rows
    assert list(data.without(table, "1".__eq__).series) == ["2/x"]
    with pytest.raises(InputError, match="more than one privacy unit"):
        read("a,2024-01-13,1,x", "a,2024-01-14,1,y", header="id,date,sales,chain", columns={"unit": "chain"})


def test_the_future_takes_the_spelling_and_types_of_the_model(save):
    file = save("Series ID,Date,STATEHOLIDAY\nb,13 Jan 2024,1\na,14 Jan 2024,2")
    future = read_future(file, ReadOptions(kinds={"state_holiday": "text", "price": "number"}))
    assert list(future.dates) == ["14 Jan 2024", "13 Jan 2024"]
    assert {name: list(cells) for name, cells in future.texts.items()} == {"state_holiday": ["2", "1"]}


def test_settings_come_from_the_columns_in_common(read):
    one = read("a,2024-01-13,1,1,x,3", "a,2024-01-14,1,0,y,4", header="id,date,sales,OnPromo,event,price")
    other = read("a,2024-01-13,1,0,", header="id,date,sales,ONPROMO,event")
    assert data.suggest_settings([one, other], {"horizon": 7, "known_ahead": ["On Promo"]}) == {
        "frequency": "daily",
        "shared": [{"name": "event", "kind": "text"}, {"name": "on_promo", "kind": "number"}],
        "horizon": 7,
        "known_ahead": ["on_promo"],
    }
    with pytest.raises(InputError, match="mix daily and weekly"):
        data.suggest_settings([one, read("a,2024-01-13,1", "a,2024-01-20,1")], {})


def test_the_wide_form_takes_up_days_added_after_registration(save):
    calendar = save("date,d,event_name_1,snap_TX\n2020-01-01,d_1,NewYear,1\n2020-01-02,d_2,,0")
    first = data.read(save("id,state_id,d_1\na,TX,4"), ReadOptions(preset="m5", calendar=calendar))
    later = data.read(save("id,state_id,d_1,d_2\na,TX,4,5"), first.options, strict=False)
    assert (list(later.sales), list(later.column("snap", "number"))) == ([4, 5], [1, 0])
    assert list(later.texts["event"]) == ["NewYear", ""]
