"""Small sound inputs that several targets start from."""

import tarfile
from pathlib import Path

import numpy as np

SALES_SETTINGS = {
    "rounds": 1,
    "steps": 2,
    "horizon": 3,
    "known_ahead": ["price"],
    "shared": [{"name": "price", "kind": "number"}, {"name": "kind", "kind": "text"}],
}
POI_REQUEST = {"user_id": "a-user-1", "timestamp": "2025-03-01T09:00:00+01:00", "k": 10}


def sales_request(model, days=3):
    columns = {name: 1.0 if kind == "number" else "a" for name, kind in model.kinds.items()}
    rows = [{"date": f"2025-01-{day + 1:02}", "columns": columns} for day in range(days + 2)]
    return {"series_id": "x", "history": [row | {"sales": 5.0} for row in rows[:days]], "future": rows[days:]}


def sales_rows(days=70):
    rows = (
        f"{series},{np.datetime64('2025-01-01') + day},{10 + day % 7},{2 + day % 3}.5,{series}-kind\n"
        for series in ("x", "y")
        for day in range(days)
    )
    return "series_id,date,sales,price,kind\n" + "".join(rows)


def unpack_stored_formats(folder):
    """Every stored format, as this version makes it."""
    with tarfile.open(max((Path(__file__).parents[1] / "formats").glob("*.tar.xz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder
