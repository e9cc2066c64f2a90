"""The usual names of a sales table's columns."""

from dataclasses import replace

from fedkg.tables.cells import Cells
from fedkg.tables.names import key
from fedkg.tables.schema import Field, Schema
from fedkg.tasks.sales.data.options import SalesOptions

MAX_FURTHER_COLUMNS = 500

_STORES = ("store_id", "store", "store_nbr", "shop_id", "shop", "outlet")
_ITEMS = ("item_id", "item", "item_nbr", "sku", "product_id", "product", "family", "dept_id", "dept")
_ITEMS_TOO = ("article", "article_id", "stock_code", "product_code", "item_code", "product_name", "item_name")
_SERIES = [
    name
    for items, alone in ((_ITEMS, ()), (_ITEMS_TOO, (*_STORES, *_ITEMS, *_ITEMS_TOO, "id")))
    for name in (*(f"{store}+{item}" for store in _STORES for item in items), *alone)
]
SERIES = Field("series_id", " ".join(("series", "unique_id", *_SERIES)), required=False)
DATE = Field(
    "date",
    "ds sales_date order_date timestamp datetime period week_start day week month quarter"
    " week_ending week_end invoice_date transaction_date sale_date created_at year_week year_month",
    joiner="-",
)
# A column that happens to be called "unit" is more likely to say "kg" than to name a privacy unit.
UNIT = Field("unit", required=False, by_own_name=False)
QUANTITIES = ("quantity", "qty", "units", "quantity_sold", "qty_sold", "quantity_ordered")
SALES = Field(
    "sales",
    " ".join(("daily_sales weekly_sales monthly_sales unit_sales units_sold num_sold y", *QUANTITIES))
    + " demand revenue sold sales_amount target",
)
KEYS = ("series_id", "date", "unit")

# Of an order line, but of no period. These are also the columns with the most distinct cells.
ORDER_DETAILS = (
    "(order|invoice|receipt|transaction|ticket|bill|basket|line|row|customer|client|member|card)"
    "(line|item)?(id|no|nr|num|number|name|key|ref|email)?|id|email|.*time|timestamp|.*date"
)


def history_schema(own: SalesOptions) -> Schema:
    return Schema(
        fields=(*([] if own.series else [SERIES]), DATE, UNIT, SALES),
        further=MAX_FURTHER_COLUMNS,
        skipped=ORDER_DETAILS if own.orders else "",
        hint=lambda header: ", or use --preset m5 --calendar FILE" * ("d1" in map(key, header.names)),
    )


def future_schema(own: SalesOptions) -> Schema:
    fields = (replace(SERIES, required=not own.series), DATE, UNIT, replace(SALES, required=False))
    return Schema(fields=fields, further=MAX_FURTHER_COLUMNS, companion=True)


def further_columns(cells: Cells) -> list[str]:
    return sorted(name for name in cells.titles if name not in (*KEYS, "sales"))


def id_parts(cells: Cells, name: str) -> list[str]:
    """The further columns of which an id such as `store+item` is made. Otherwise the id's own column."""
    own = {title: ours for ours in further_columns(cells) for title in [cells.titles[ours]]}
    titles = cells.titles[name].split("+") if name in cells else []
    if len(titles) > 1 and all(title in own for title in titles):
        return [own[title] for title in titles]
    return [name] if titles else []
