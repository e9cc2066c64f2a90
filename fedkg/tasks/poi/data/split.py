"""Check-ins, as `fedkg split` sees them."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.cluster.vq import kmeans2

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, commonest
from fedkg.tables.options import ReadOptions
from fedkg.tables.schema import Field
from fedkg.tables.source import open_table
from fedkg.task.split import Codes, Splittable
from fedkg.tasks.poi.common.catalog import Catalog, on_sphere
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.data.reading import beside_catalog, check_in_schema, read_catalog, read_check_ins


def splittable(source: Any, options: ReadOptions, public: Any = None) -> Splittable:
    """Without a `public` catalogue, one is made from the check-ins."""
    table = read_check_ins(
        source, options if public is None else beside_catalog(public, options), strict=True
    )
    catalog = _catalog(table) if public is None else read_catalog(public, options)
    return Splittable(
        unit=table.user,
        group=table.category if table.categories else table.place,
        feature=table.place,
        feature_name="the places visited",
        column=partial(_column, source, table),
        regions=partial(_regions, table if public is None else table.located_by(catalog)),
        rows=lambda keep: table.select(keep).columns(),
        public={"catalog.csv": catalog.columns()},
    )


def _catalog(table: CheckIns) -> Catalog:
    """Every place with known coordinates, with the position and category that most of its rows give."""
    located = table.select(~np.isnan(table.latitude)).compact()
    if not len(located):
        raise InputError("no check-in has known coordinates, so give the catalogue with --catalog FILE")
    positions, position = np.unique(located.latitude + 1j * located.longitude, return_inverse=True)
    usual = positions[commonest(located.place, position)]
    category = commonest(located.place, located.category).astype(np.int32)
    return Catalog(located.place_ids, usual.real, usual.imag, category, located.categories)


def _column(source: Any, table: CheckIns, name: str) -> tuple[Texts, Codes]:
    """A table in memory has only the usual columns, so this one is read on its own."""
    titles = table.options.columns
    schema = replace(check_in_schema(table.options), fields=(Field("user_id"), Field("split_by")))
    columns = {"user_id": titles["user_id"], "split_by": titles.get(name, name)}
    with open_table(source, schema, table.options.model_copy(update={"columns": columns})) as cells:
        users, user = cells.texts("user_id")
        values, value = cells.texts("split_by")
    usual = commonest(user[user >= 0], value[user >= 0])
    return np.array(["blank", *values], object), usual[np.searchsorted(users, table.users)][table.user] + 1


def _regions(table: CheckIns, count: int, random: np.random.Generator) -> Codes:
    """Cluster users by the middle of their check-ins. Those with no known position go anywhere."""
    located = table.select(~np.isnan(table.latitude))
    points = np.split(on_sphere(located.latitude, located.longitude), located.starts[1:-1])
    homes = np.array([np.median(own, axis=0) for own in points if len(own)]).reshape(-1, 3)
    if len(np.unique(homes, axis=0)) < count:
        raise InputError(
            f"the users have fewer than {count} distinct positions; lower --silos, or use --by random"
        )
    region = random.integers(count, size=len(table.users))
    with warnings.catch_warnings(action="ignore"):
        # SciPy warns of an empty cluster, which the splitter refuses in its own words.
        clusters = kmeans2(homes - homes.mean(axis=0), count, 30, minit="++", seed=random)[1]
    region[np.searchsorted(table.users, located.users)] = clusters
    return region
