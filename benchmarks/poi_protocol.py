"""How the next-place benchmarks prepare real check-ins and score a model.

Places need 2 check-ins and users 10, and a user keeps their latest 256. `fedkg split` deals the users into
silos. The last tenth of each user's check-ins is the test, ranked against the whole catalogue, revisits
included. FEDKG_DATA names the folder that holds poi/<name>.csv.gz.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedkg.tables.options import ReadOptions
from fedkg.tables.write import write_csv
from fedkg.task.registry import get_task
from fedkg.task.split import split
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.data.split import splittable
from fedkg.tasks.poi.personal import evaluation
from fedkg.tasks.poi.personal.evaluation import rank_of

DATA_SETS = ("nyc", "north_america", "petaling_jaya")
DIRICHLET_ALPHA = 0.5


@dataclass(frozen=True)
class Federation:
    catalog: Catalog
    silos: dict[str, CheckIns]
    """Training and test rows together."""

    @property
    def training(self):
        return {name: table.select(~is_test(table)).compact() for name, table in self.silos.items()}


def from_the_end(table):
    """For each row, how many of its user's rows are at or after it."""
    return table.starts[1:][table.user] - np.arange(len(table))


def is_test(table):
    return from_the_end(table) <= (np.diff(table.starts) // 10)[table.user]


def read(name):
    if "FEDKG_DATA" not in os.environ:
        sys.exit("skipped: FEDKG_DATA is not set")
    table = get_task("poi").read(Path(os.environ["FEDKG_DATA"], "poi", f"{name}.csv.gz"))
    table = table.select(np.isfinite(table.latitude))
    table = table.select(np.bincount(table.place)[table.place] >= 2)
    table = table.select((np.diff(table.time, prepend=-1) != 0) | (np.diff(table.user, prepend=-1) != 0))
    return table.select((np.diff(table.starts)[table.user] >= 10) & (from_the_end(table) <= 256))


def federation(name, by="region", silos=10):
    table = read(name)
    with tempfile.TemporaryDirectory() as scratch:
        whole, folder = Path(scratch, "whole.csv"), Path(scratch, "split")
        write_csv(table.columns(), whole)
        split(splittable(whole, ReadOptions()), folder, by, silos, DIRICHLET_ALPHA, seed=0)
        tables = {file.stem: get_task("poi").read(file) for file in sorted(folder.glob("silos/*.csv"))}
        return Federation(Catalog.unpack(get_task("poi").pack_public(folder / "catalog.csv")), tables)


def _plain(poi_id):
    """Without the prefix that gives a silo ids of its own."""
    return poi_id.rpartition("/")[2]


def ranks(model, table, test):
    """Where the model put the place of each test check-in, and whether that place was new to the user."""
    found, new = [], []
    ids = table.place_ids[table.place]
    for user, start, end in zip(table.users, table.starts, table.starts[1:], strict=False):
        rows = start + np.flatnonzero(test[start:end])
        answers = model.suggest(table, user, table.time[rows], table.utc_offset[rows], 10)
        for row, answer in zip(rows, answers, strict=True):
            found.append(rank_of(_plain(ids[row]), [_plain(place.poi_id) for place in answer]))
            new.append(table.place[row] not in table.place[start:row])
    return np.array(found), np.array(new)


def score(models, silos):
    """`evaluation.score` over all the silos' requests."""
    each = [ranks(models[name], table, is_test(table)) for name, table in silos.items()]
    return evaluation.score(*map(np.concatenate, zip(*each, strict=True)))
