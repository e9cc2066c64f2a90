"""The catalogue as one silo sees it: under the silo's own ids, and with the places that only the silo has."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.places import Places, position_km
from fedkg.tasks.poi.data.check_ins import CheckIns


@dataclass(frozen=True, eq=False)
class OwnPlaces:
    catalog: Catalog
    ids: Sequence[str]
    """This and the next three have one entry for each of the silo's places."""
    index: Array
    """Its index in the catalogue, or beyond the catalogue's end if unlisted. No two are the same."""
    position: Array
    category: Array
    further_categories: Sequence[str]
    """The silo's categories that the catalogue lacks."""

    @classmethod
    def of(cls, table: CheckIns, catalog: Catalog) -> Self:
        rows = _representative_rows(table)
        ids = table.place_ids[table.place[rows]]
        position = position_km(table.latitude[rows], table.longitude[rows])
        by_id = catalog.find(ids) >= 0
        index = catalog.match(ids, table.latitude[rows], table.longitude[rows])
        offset = position - position_km(catalog.latitude[index], catalog.longitude[index])
        # Where several places match one entry, a match by id keeps it, or else the nearest.
        claims = np.lexsort((np.linalg.norm(offset, axis=1), ~by_id, index))
        index[claims[1:][np.diff(index[claims]) == 0]] = -1
        index[index < 0] = len(catalog) + np.arange(np.count_nonzero(index < 0))

        further = sorted(set(table.categories) - set(catalog.categories))
        number = {name: i for i, name in enumerate([*catalog.categories, *further])}
        codes = np.array([*map(number.get, table.categories), -1], np.int32)
        return cls(catalog, ids.tolist(), index, position, codes[table.category[rows]], further)

    def only(self, visited: Array) -> tuple["OwnPlaces", Array, Array]:
        """A copy that keeps only the silo's `visited` places, and masks of the places and categories kept."""
        kept, listed = np.isin(self.index, visited), len(self.catalog.categories)
        place, category = np.arange(len(self.places)), np.arange(len(self.categories))
        places = (place < len(self.catalog)) | np.isin(place, visited)
        categories = (category < listed) | np.isin(category, self.category[kept])
        own = OwnPlaces(
            self.catalog,
            list(compress(self.ids, kept)),
            (np.cumsum(places) - 1)[self.index[kept]].astype(self.index.dtype),
            self.position[kept],
            np.append(np.cumsum(categories) - 1, -1)[self.category[kept]].astype(np.int32),
            list(compress(self.further_categories, categories[listed:])),
        )
        return own, places, categories

    @cached_property
    def categories(self) -> list[str]:
        return [*self.catalog.categories, *self.further_categories]

    @cached_property
    def category_numbers(self) -> dict[str, list[int]]:
        """By the name without letter case."""
        numbers: dict[str, list[int]] = {}
        for number, name in enumerate(self.categories):
            numbers.setdefault(name.casefold(), []).append(number)
        return numbers

    @cached_property
    def places(self) -> Places:
        """The catalogue's position and category take precedence over the silo's."""
        listed = Places.of(self.catalog)
        further = self.index >= len(listed)
        category = np.concatenate([listed.category, self.category[further]])
        category[self.index] = np.where(category[self.index] < 0, self.category, category[self.index])
        position = np.concatenate([listed.position, self.position[further]])
        return Places(position, category, len(self.categories))

    @cached_property
    def names(self) -> Array:
        """The id to answer with, for every place."""
        names = np.empty(len(self.places), object)
        names[: len(self.catalog)] = self.catalog.ids
        names[self.index] = self.ids
        return names

    @cached_property
    def _index_of(self) -> dict[str, int]:
        return dict(zip(self.ids, self.index.tolist(), strict=True))

    def rows_at(self, table: CheckIns, rows: Array) -> dict[str, Array]:
        """These rows as in a privacy unit, except that `own_place` indexes `table.place_ids`."""
        own_place, latitude, longitude = table.place[rows], table.latitude[rows], table.longitude[rows]
        distinct, which = np.unique(own_place, return_inverse=True)
        place = np.array([self._index_of.get(each, -1) for each in table.place_ids[distinct]], np.int32)[
            which
        ]
        if (unknown := place < 0).any():
            ids = table.place_ids[own_place[unknown]]
            place[unknown] = self.catalog.match(ids, latitude[unknown], longitude[unknown])
        return {
            "time": table.time[rows],
            "utc_offset": table.utc_offset[rows],
            "latitude": latitude,
            "longitude": longitude,
            "place": place,
            "own_place": own_place,
        }


def _representative_rows(table: CheckIns) -> Array:
    """For each place that has rows, its latest one with coordinates, or else its latest."""
    priority = table.time - (1 << 40) * np.isnan(table.latitude)
    best = np.full(len(table.place_ids), priority.min(initial=0))
    np.maximum.at(best, table.place, priority)
    rows = np.flatnonzero(priority == best[table.place])[::-1]
    return rows[np.unique(table.place[rows], return_index=True)[1]]
