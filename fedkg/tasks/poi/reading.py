from typing import Any

import numpy as np

from fedkg.tables.arrays import number_texts
from fedkg.tables.thin import NUMBER, load
from fedkg.tasks.poi.catalog import Catalog
from fedkg.tasks.poi.check_ins import CheckIns, Requests

CASTS = {
    "timestamp": "epoch({}::timestamp)::bigint",
    "latitude": NUMBER,
    "longitude": NUMBER,
    "tz_offset_min": NUMBER + "*60",
}


def read_check_ins(source: Any, options: Any, *, strict: bool) -> CheckIns:
    c = load(source, CASTS)
    return CheckIns.from_rows(
        c["user_id"],
        c["poi_id"],
        c["timestamp"],
        c["latitude"],
        c["longitude"],
        c.get("tz_offset_min"),
        c.get("category"),
    )


def read_requests(source: Any, options: Any) -> Requests:
    c = load(source, CASTS)
    offset = c.get("tz_offset_min", np.full(len(c["user_id"]), np.nan)).astype(np.float32)
    return Requests(
        user_id=c["user_id"], timestamp=load(source, {})["timestamp"], time=c["timestamp"], utc_offset=offset
    )


def read_catalog(source: Any, options: Any) -> Catalog:
    c = load(source, CASTS)
    o = np.argsort(c["poi_id"])
    names, codes = number_texts(["", *c.get("category", [""] * len(o))])
    return Catalog(c["poi_id"][o], c["latitude"][o], c["longitude"][o], codes[1:][o] - 1, tuple(names[1:]))
