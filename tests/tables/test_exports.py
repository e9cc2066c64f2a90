"""Sales as tills, pivot tables and reports export them. All the inputs are invented."""

import datetime
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.tasks.sales.data import tables as data
from fedkg.tasks.sales.data.missing import for_personal_use, for_release
from fedkg.tasks.sales.data.reading import read_future
from fedkg_cli.main import make_app
from fedkg_cli.options import as_flags
from fedkg_silo import datasets
from fedkg_silo.intake import stamp_of


def rows(table):
    return [" ".join(row).strip() for row in zip(*table.columns().values(), strict=True)]


@pytest.fixture
def read(save):
    """Reads lines of text, and checks that the stored options give the same at a job and at a refresh."""

    def read(*lines, **options):
        file = save("\n".join(lines))
        table = data.read(file, ReadOptions(**options))
        stored = ReadOptions.parse(table.options.model_dump_json())
        for strict in () if table.stats.unfit_for_jobs else (False, True):
            again = data.read(file, stored, strict=strict)
            assert (rows(again), again.frequency, again.missing) == (
                rows(table),
                table.frequency,
                table.missing,
            )
        return table

    return read


def every(days, count, start="2024-01-01", series="a", sales=5):
    first = datetime.date.fromisoformat(start)
    return [f"{series},{first + datetime.timedelta(days * at)},{sales}" for at in range(count)]


HEADER = "sku,date,units"
TILL = [row for at, row in enumerate(every(1, 60)) if at % 5 in (0, 1, 4)]


def test_a_table_that_leaves_out_its_zeros_needs_a_choice(read):
    with pytest.raises(InputError, match=r"40% of the days .* --missing zero .* --missing unknown"):
        read(HEADER, *TILL)
    assert for_personal_use(read(HEADER, *TILL, missing="zero")).sales.mean() == 3
    assert for_personal_use(read(HEADER, *TILL, missing="unknown")).sales.mean() == 5
    assert read(HEADER, *TILL, "a,2023-12-31,0").missing is None


def test_gaps_in_series_that_hardly_sell_are_only_a_warning(read, caplog):
    read(HEADER, *TILL, *every(1, 60, series="b", sales=5000))
    assert "--missing zero" in caplog.text


def test_a_registration_from_before_the_choice_keeps_working(save):
    stored = data.read(save("\n".join([HEADER, *every(1, 9)]))).options.model_dump(mode="json")
    old = ReadOptions.parse({name: stored[name] for name in stored.keys() - {"totals", "joined"}})
    for strict in (False, True):
        table = data.read(save("\n".join([HEADER, *TILL]).replace("a,", "Total,")), old, strict=strict)
        assert len(for_personal_use(table)) == len(TILL)


def test_zeros_end_with_the_series_in_a_release_and_with_the_table_in_the_personal_track(read):
    table = read(
        "sku,date,units,price",
        "a,2024-01-01,1,2",
        "a,2024-01-03,4,3",
        "b,2024-01-04,7,9",
        missing="zero",
        frequency="daily",
    )
    own = ["a 2024-01-01 1 2", "a 2024-01-02 0 2", "a 2024-01-03 4 3"]
    assert rows(for_release(table)) == [*own, "b 2024-01-04 7 9"]
    assert rows(for_personal_use(table)) == [*own, "a 2024-01-04 0 3", "b 2024-01-04 7 9"]


def test_a_stray_date_costs_a_bounded_number_of_zeros(read):
    table = read(
        HEADER, "a,1901-01-01,1", "a,2199-01-01,1", "b,2024-01-01,1", missing="zero", frequency="daily"
    )
    assert len(for_release(table)) < 2200
    assert (
        for_personal_use(table).only("b").day.max()
        < (datetime.date(2100, 1, 1) - datetime.date(1970, 1, 1)).days
    )


@pytest.mark.parametrize(
    ("dates", "frequency"),
    [
        (pd.date_range("2022-01-01", periods=6, freq="QS"), "quarterly"),
        (pd.date_range("2022-01-01", periods=6, freq="QE-JAN"), "quarterly"),
        (pd.date_range("2022-01-02", periods=15, freq="28D"), "four-weekly"),
        (["2023-02-01", "2023-03-01"], "monthly"),
        (["2023-01-31", "2023-02-28"], "monthly"),
        (["Jan 2023", "Apr 2023", "Jul 2023"], "quarterly"),
    ],
)
def test_longer_periods(read, dates, frequency):
    assert read(HEADER, *(f"a,{date},1" for date in dates)).frequency == frequency


@pytest.mark.parametrize(
    ("spacing", "days"),
    [("14D", "14"), ("SMS", "14 to 17"), ("2MS", "6. to 62"), ("YS", "365 to 366"), ("2D", "2")],
)
def test_any_other_spacing_is_named(read, spacing, days):
    with pytest.raises(InputError, match=f"the dates are {days} days apart"):
        read(HEADER, *(f"a,{date},1" for date in pd.date_range("2020-01-01", periods=12, freq=spacing)))


@pytest.mark.parametrize("first", ["2024-01-01", "2024-01-04"])
def test_short_weeks_at_either_end_are_set_aside(read, first):
    table = read(HEADER, f"a,{first},2", *every(7, 6, "2024-01-07"), "a,2024-02-13,1")
    assert (table.frequency, set(table.sales)) == ("weekly", {5})
    assert table.stats.set_aside == {"short first or last week": 2}


@pytest.mark.parametrize(
    ("title", "cells", "first", "frequency"),
    [
        *(
            ("week", [form.format(week) for week in (2, 3)], "2025-01-06", "weekly")
            for form in (
                "2025-{:02}",
                "2025{:02}",
                "2025/{}",
                "{}/2025",
                "2025W{:02}",
                "Week {} 2025",
                "KW {}/2025",
            )
        ),
        ("period", ["2025-02", "2025-03"], "2025-02-01", "monthly"),
        ("month", ["202502", "202503"], "2025-02-01", "monthly"),
        ("month", ["2025M02", "2025M03"], "2025-02-01", "monthly"),
        ("month", ["Feb-25", "Mar-25"], "2025-02-01", "monthly"),
        ("month", ["Sept. 2025", "Oct. 2025"], "2025-09-01", "monthly"),
        ("month", ["2025 February", "2025 March"], "2025-02-01", "monthly"),
        ("date", ["2025Q2", "2025Q3"], "2025-04-01", "quarterly"),
        ("date", ["Q2 2025"], "2025-04-01", "quarterly"),
        ("quarter", ["2025-2", "2025-3"], "2025-04-01", "quarterly"),
        ("year,week", ["2025,2", "2025,3"], "2025-01-06", "weekly"),
        ("year,month", ["2025,Feb", "2025,Mar"], "2025-02-01", "monthly"),
        ("year,month,day", ["2025,2,3", "2025,2,4"], "2025-02-03", "daily"),
    ],
)
def test_spellings_of_periods(read, title, cells, first, frequency):
    table = read(f"sku,{title},units", *(f"a,{cell},1" for cell in cells))
    assert (rows(table)[0][:14], table.frequency, len(table)) == (f"a {first} 1", frequency, len(cells))


@pytest.mark.parametrize(("form", "first"), [("%Y-%W", "2025-03-17"), ("%Y-%V", "2025-03-10")])
def test_a_given_format_of_weeks(read, form, first):
    table = read(HEADER, *(f"a,2025-{week},1" for week in range(11, 16)), date_format=form)
    assert (rows(table)[0], table.frequency, len(table)) == (f"a {first} 1", "weekly", 5)


def test_numbered_weeks_need_the_date_of_the_first(read, save):
    lines = ["store,brand,week,units", *(f"2,1,{week},9" for week in (40, 41, 43, 44))]
    options = {"columns": {"series_id": "store+brand"}}
    with pytest.raises(InputError, match=r"'40' is a period's number.*--start-date"):
        read(*lines, **options)
    table = read(*lines, **options, start_date="2024-01-04")
    assert (table.frequency, len(table), rows(table)[0]) == ("weekly", 4, "2/1 2024-10-03 9 1 2")
    future = read_future(save("store,brand,week\n2,1,45"), ReadOptions(**options, start_date="2024-01-04"))
    assert (list(future.dates), rows(future)[0][:14]) == (["45"], "2/1 2024-11-07")


def test_a_row_number_is_not_the_series(read):
    numbered = [f"{at},{row}" for at, row in enumerate(every(1, 8, series="bun"))]
    assert list(read("id,article,date,qty", *numbered).series) == ["bun"]
    with pytest.raises(InputError, match=r"'id' differs in every row.*--column series_id"):
        read("id,ware,date,qty", *numbered)
    assert list(read("id,ware,date,qty", *numbered, series="bun").series) == ["bun"]


def test_ids_that_are_spelt_almost_alike_are_pointed_out(read, caplog):
    table = read(HEADER, *(f"{name},2024-01-01,1" for name in ("Tea", "TEA", "7", "007", "7.0", "70", "7.5")))
    assert data.describe(table)["noted"]["series ids spelt almost alike"] == 3
    assert "read as different series" in caplog.text


ORDERS = [
    "Order No,Date,SKU,Qty,Unit Price,Amount,Customer",
    "1,2025-01-02 09:00,tea,1,4,4,ann",
    "2,2025-01-02 15:30,tea,3,2,6,bob",
    "3,2025-01-04 10:00,tea,2,5,10,ann",
    "4,2025-01-04 11:00,tea,-1,9,-9,ann",
]


def test_order_lines_are_summed_and_prices_weighted(read):
    with pytest.raises(InputError, match=r"duplicate daily row .* --orders$"):
        read(*ORDERS)
    table = read(*ORDERS, orders=True)
    assert table.stats.ignored_columns == ("Order No", "Customer")
    assert rows(for_release(table)) == [
        "tea 2025-01-02 4 10 2.5",
        "tea 2025-01-03 0 10 2.5",
        "tea 2025-01-04 1 1 5",
    ]
    assert len(for_release(read(*ORDERS, orders=True, missing="unknown"))) == 2
    assert rows(read(*ORDERS, orders=True, frequency="monthly")) == ["tea 2025-01-01 5 11 3.3333333333333335"]


def test_summed_order_lines_agree_with_pandas():
    draw = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(90 * 86400, size=3000), "s")
    frame = pd.DataFrame(
        {"sku": draw.choice(list("abc"), 3000), "date": times, "qty": draw.integers(1, 9, 3000)}
    )
    frame["price"] = draw.integers(1, 99, 3000)
    table = data.read(frame, ReadOptions(orders=True, frequency="weekly"))
    weeks = (
        frame.assign(paid=frame.qty * frame.price).groupby(["sku", pd.Grouper(key="date", freq="W")]).sum()
    )
    np.testing.assert_array_equal(table.sales, weeks.qty)
    np.testing.assert_allclose(table.numbers["price"], weeks.paid / weeks.qty)


def test_a_column_that_tells_duplicates_apart_is_advised(read):
    with pytest.raises(InputError, match=r"--column series_id=sku\+Branch$"):
        read("sku,date,units,Branch", "a,2024-01-01,1,x", "a,2024-01-01,1,y")
    with pytest.raises(InputError, match="--column series_id=YOURS"):
        read("Ware,date,units", "a,2024-01-01,1", "b,2024-01-01,1", orders=True)


def test_days_are_summed_into_longer_periods_and_cut_ones_are_not_learnt(read):
    days = every(1, 26, "2024-01-04")
    table = read(HEADER, *days, frequency="weekly")
    assert (list(table.sales), table.options.sum_from) == ([20, 35, 35, 35, 5], "daily")
    for view in (for_personal_use, for_release):
        np.testing.assert_array_equal(view(table).sales, [np.nan, 35, 35, 35, np.nan])
    holed = read(HEADER, *days[:5], *days[6:], frequency="weekly", missing="unknown")
    np.testing.assert_array_equal(holed.sales, [np.nan, np.nan, 35, 35, np.nan])
    weekdays = [row for at, row in enumerate(every(1, 14)) if at % 7 < 5]
    assert list(for_personal_use(read(HEADER, *weekdays, frequency="weekly", missing="zero")).sales) == [
        25,
        25,
    ]
    with pytest.raises(InputError, match="weekly, and do not add up to monthly"):
        read(HEADER, *every(7, 12), frequency="monthly")


TIDY = ["jam 2025-01-01 5", "jam 2025-02-01 0", "jam 2025-03-01 7"]
TIDY += ["tea 2025-01-01 10", "tea 2025-02-01 12", "tea 2025-03-01 14"]
SHEETS = {
    "periods": "SKU,Jan 2025,Feb 2025,Mar 2025\ntea,10,12,14\njam,5,0,7",
    "periods and totals": "From,2025-01-01,To,2025-03-31\nRow Labels,Jan-25,Feb-25,Mar-25,Grand Total\n"
    "tea,10,12,14,36\njam,5, - ,7,12\nGrand Total,15,12,21,48",
    "series": "Month,tea,jam,Total\n2025-01,10,5,15\n2025-02,12,0,12\n2025-03,14,7,21\nTotal,36,12,48",
    "labels once": "Product,Month,Units\n,,kg\ntea,2025-01,10\n,2025-02,12\n,2025-03,14\ntea Total,,36\n"
    "jam,2025-01,5\n,2025-02,$ -\n,2025-03,7\nGrand Total,,48",
    "dates once": "Month,Product,Units\n2025-01,tea,10\n,jam,5\n2025-02,tea,12\n,jam,0\n"
    "2025-03,tea,14\n,jam,7",
    "pages": "item_id,timestamp,target\ntea,2025-01,10\njam,2025-01,5\nTotal,2025-01,15\n"
    "item_id,timestamp,target\n"
    "tea,2025-02,12\njam,2025-02,0\ntea,2025-03,14\njam,2025-03,7\n,Grand Total,48",
}


@pytest.mark.parametrize("layout", SHEETS)
def test_sheets(read, layout):
    assert rows(read(SHEETS[layout])) == TIDY


def test_labels_of_two_levels_are_carried_down(read):
    lines = ["N,tea,2025-01-01,1", ",,2025-01-02,2", ",jam,2025-01-01,3", "S,tea,2025-01-01,4"]
    assert list(read("Store,Product,Date,Units", *lines).series) == ["N/jam", "N/tea", "S/tea"]
    wide = read("Store,Product,Jan 2025,Feb 2025", "N,tea,1,2", ",jam,3,", "N Total,,4,2", "S,tea,5,6")
    assert (list(wide.series), list(wide.sales)) == (["N/jam", "N/tea", "S/tea"], [3, 1, 2, 5, 6])


def test_a_stray_blank_is_not_carried_and_a_product_may_be_called_total(read, caplog):
    table = read(HEADER, *every(1, 3, series="Paste Total"), ",2024-01-04,9")
    assert (list(table.series), table.stats.set_aside) == (["Paste Total"], {"blank series_id": 1})
    assert "'Paste Total' is read as a series" in caplog.text


@pytest.mark.parametrize(
    ("layout", "cause"), [("labels once", "repeat the labels"), ("series", "xlsx or Parquet")]
)
def test_a_layout_that_ties_series_together_cannot_be_registered(save, layout, cause):
    with pytest.raises(InputError, match=f"cannot be registered.*{cause}"):
        datasets.examine(save(SHEETS[layout]), ReadOptions(), task=None, name=None)
    with pytest.raises(InputError, match=cause):
        datasets.examine(save(SHEETS[layout]), ReadOptions(read_as="sales"), task="statistics", name=None)


def test_a_wide_sheet_takes_up_periods_added_after_registration(save):
    stored = datasets.examine(save(SHEETS["periods"]), ReadOptions(), task=None, name=None).options
    later = save("SKU,Feb 2025,Mar 2025,Apr 2025\ntea,12,14,16")
    assert list(data.read(later, ReadOptions.parse(stored), strict=False).sales) == [12, 14, 16]


def test_measures_are_not_taken_for_series(read):
    with pytest.raises(InputError, match=r"no column sales.*--wide series"):
        read("date,takings,price", "2025-01-01,1,2")


def test_the_advice_for_wide_sheets_works(read):
    serial = ["sku,45658,45689,45717", "tea,1200.5,1201.5,1202.5"]
    with pytest.raises(InputError, match="--date-format excel"):
        read(*serial)
    assert read(*serial, date_format="excel").frequency == "monthly"
    numbered = ["sku,W1,W2,W3", "tea,1,2,3"]
    with pytest.raises(InputError, match="--start-date and --frequency"):
        read(*numbered)
    assert rows(read(*numbered, start_date="2025-01-06", frequency="weekly"))[-1] == "tea 2025-01-20 3"
    noted = ["date,tea,jam,Remarks", "2025-01-01,1,2,wet"]
    with pytest.raises(InputError, match="--column notes=YOURS"):
        read(*noted)
    assert rows(read(*noted, columns={"notes": "Remarks"})) == [
        "jam 2025-01-01 2 wet",
        "tea 2025-01-01 1 wet",
    ]


def test_a_change_in_a_joined_table_is_noticed(save):
    stores = save("store,size\n1,5")
    options = ReadOptions(join=stores, frequency="daily")
    dataset = datasets.examine(save("\n".join(SHOPS)), options, task="sales", name=None)
    before = stamp_of(dataset)
    stores.write_text("store,size\n1,50")
    assert stamp_of(dataset) != before


def test_a_split_into_one_silo_writes_a_sheet_as_a_plain_table(save, tmp_path):
    command = [
        "split",
        "sales",
        str(save(SHEETS["labels once"])),
        "--silos",
        "1",
        "--out",
        str(tmp_path / "out"),
    ]
    CliRunner().invoke(make_app(), command, catch_exceptions=False)
    [plain] = map(data.read, (tmp_path / "out/silos").iterdir())
    assert (rows(plain), plain.stats.unfit_for_jobs) == (TIDY, None)


def test_a_single_series_and_blanks(read):
    assert rows(read("ds,y", "2025-01-01,N/A", "2025-01-02,-")) == ["all 2025-01-01", "all 2025-01-02 0"]


def test_a_zipped_table(save):
    def zipped(*names):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(name, SHEETS["periods"])
        return save(file.getvalue())

    assert rows(data.read(zipped("export/sales.csv", "__MACOSX/export/._sales.csv"))) == TIDY
    with pytest.raises(InputError, match=r"2 files.*unzip"):
        data.read(zipped("a.csv", "b.csv"))


SHOPS = [
    "Store,Item,Date,Units",
    "1,tea,2025-01-01,5",
    "1,tea,2025-01-03,6",
    "2,tea,2025-01-02,7",
    "2,tea,2025-01-03,8",
]


def test_joined_tables_add_columns_also_to_days_with_no_sale(read, save):
    stores = save("Store ID;Size\n1;1,5\n1;1,5\n3;9")
    holidays = save("date,holiday\n2 Jan 2025,Fair\n25 Dec 2025,Christmas")
    table = read(*SHOPS, join=[stores, holidays], missing="zero", frequency="daily")
    filled = for_release(table)
    assert list(filled.texts["holiday"]) == ["", "Fair", "", "Fair", ""]
    np.testing.assert_array_equal(filled.numbers["size"], [1.5, 1.5, 1.5, np.nan, np.nan])
    assert table.stats.noted[f"rows with no match in {stores.name}"] == 2


def test_a_weekly_price_holds_for_its_week_and_holidays_reach_their_week(read, save):
    prices = save("sku,week,price\na,2024-01-01,1\na,2024-01-08,2\na,2024-01-15,3")
    table = read(HEADER, *every(1, 22), join=prices)
    np.testing.assert_array_equal(table.numbers["price"], [1] * 7 + [2] * 7 + [3] * 7 + [np.nan])
    holidays = save("date,holiday\n2024-01-09,Fair\n2024-01-10,Fair")
    assert list(read(HEADER, *every(7, 3), join=holidays).texts["holiday"]) == ["", "Fair", ""]


@pytest.mark.parametrize(
    ("joined", "cause"),
    [
        ("store,size\n1,5\n1,6", "rows 1 and 2 differ, but have the same store"),
        ("store,size\n01,5", "no row matches the sales by store"),
        ("town,size\nx,5", "neither a date nor a column"),
    ],
)
def test_a_table_that_cannot_be_joined(read, save, joined, cause):
    with pytest.raises(InputError, match=cause):
        read(*SHOPS, join=save(joined), frequency="daily")


def test_the_options_as_flags(save):
    tables = [save("sku,colour\ntea,green"), save("date,holiday\n2025-01-02,Fair")]
    flags = as_flags(ReadOptions(orders=True, missing="unknown", join=tables))
    result = CliRunner().invoke(
        make_app(), ["data", "check", "sales", str(save("\n".join(ORDERS))), "--json", *flags]
    )
    facts = json.loads(result.stdout)
    assert (facts["rows"], facts["kept"], facts["format"]["missing"]) == (4, 2, "unknown")
    assert {"colour", "holiday"} < facts["further_columns"].keys()
