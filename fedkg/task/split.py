"""Partitions one table's units into silos, for research and rehearsal. A unit is never divided."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkg.errors import InputError
from fedkg.tables.arrays import Texts, commonest
from fedkg.tables.folder import Columns, write_folder

DEFAULT_SILOS = 5
MAX_SILOS = 1000
_MAX_NAME = 40

Codes = NDArray[Any]
Summary = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Splittable:
    """What a task tells the splitter. Arrays have one value for each row."""

    unit: Codes
    """Numbered from 0 with no gaps."""
    group: Codes
    """The classes of which a Dirichlet split gives each silo its own mix."""
    feature: Codes
    """What the silos are compared by."""
    feature_name: str
    column: Callable[[str], tuple[Texts, Codes]]
    """A column's distinct values, and each row's index among them."""
    regions: Callable[[int, np.random.Generator], Codes]
    """Each unit's region, out of so many."""
    rows: Callable[[NDArray[np.bool_]], Columns]
    public: Mapping[str, Columns]


def split(table: Splittable, folder: Path, by: str, silos: int | None, alpha: float, seed: int) -> Summary:
    """Write the silos, and return what `split --json` prints.

    A silo's distance is the total variation between its `feature` and the whole table's.
    """
    if not len(table.unit):
        raise InputError("there are no rows to split")
    random = np.random.default_rng(seed)
    names, silo_of = _assign(table, by, silos, alpha, random)
    row_silo = silo_of[table.unit]
    write_folder(folder, ((name, table.rows(row_silo == at)) for at, name in enumerate(names)), table.public)
    distances = _distances(row_silo, table.feature)
    by_chance = _distances(random.permutation(silo_of)[table.unit], table.feature)
    columns = (
        names,
        np.bincount(silo_of).tolist(),
        np.bincount(row_silo).tolist(),
        distances.round(3).tolist(),
    )
    keys = "name", "units", "rows", "distance"
    return {
        "silos": [dict(zip(keys, each, strict=True)) for each in zip(*columns, strict=True)],
        "compared_by": table.feature_name,
        "heterogeneity": round(float(distances.mean()), 3),
        "random_heterogeneity": round(float(by_chance.mean()), 3),
    }


def _assign(
    table: Splittable, by: str, silos: int | None, alpha: float, random: np.random.Generator
) -> tuple[list[str], Codes]:
    units, count = int(table.unit.max()) + 1, silos or DEFAULT_SILOS
    if by.startswith("column:"):
        values, codes = table.column(by.removeprefix("column:"))
        used, silo_of = np.unique(commonest(table.unit, codes), return_inverse=True)
        if silos is None or silos == len(used):
            if len(used) > MAX_SILOS:
                raise InputError(f"--by {by} gives {len(used):,} silos; group its values with --silos N")
            return silo_names(values[used].tolist()), silo_of
        silo_of = pack(silo_of, count)
    elif by not in ("region", "dirichlet", "random"):
        raise InputError(f"--by {by}: choose from region, dirichlet, random and column:NAME")
    elif count > units:
        raise InputError(f"{units:,} units cannot fill {count} silos; lower --silos")
    elif by == "region":
        silo_of = table.regions(count, random)
    elif by == "dirichlet":
        silo_of = _dirichlet(commonest(table.unit, table.group), count, alpha, random)
    else:
        silo_of = random.permutation(units) % count
    if (filled := len(np.unique(silo_of))) < count:
        raise InputError(f"--by {by} fills only {filled} of {count} silos; lower --silos")
    return [f"silo-{at + 1:0{len(str(count))}}" for at in range(count)], silo_of


def pack(group: Codes, silos: int) -> Codes:
    """Each unit's silo, keeping groups together: the largest group left goes to the smallest silo."""
    sizes, loads = np.bincount(group), np.zeros(silos, int)
    silo_of = np.zeros(len(sizes), int)
    for each in np.argsort(-sizes, kind="stable"):
        silo_of[each] = loads.argmin()
        loads[silo_of[each]] += sizes[each]
    return silo_of[group]


def _dirichlet(group: Codes, silos: int, alpha: float, random: np.random.Generator) -> Codes:
    group = np.unique(group, return_inverse=True)[1]
    shares = random.dirichlet(np.full(silos, alpha), group.max() + 1).cumsum(axis=1)
    silo_of = (random.random((len(group), 1)) > shares[group, :-1]).sum(axis=1)
    for empty in np.setdiff1d(np.arange(silos), silo_of):
        silo_of[random.choice(np.flatnonzero(silo_of == np.bincount(silo_of).argmax()))] = empty
    return np.asarray(silo_of)


def _distances(silo_of: Codes, feature: Codes) -> NDArray[np.float64]:
    overall = np.bincount(feature) / len(feature)
    counts = (np.bincount(feature[silo_of == at], minlength=len(overall)) for at in range(silo_of.max() + 1))
    return np.array([np.abs(each / each.sum() - overall).sum() / 2 for each in counts])


def silo_names(values: Sequence[str]) -> list[str]:
    """Distinct names of lower-case letters, digits and hyphens."""
    names: list[str] = []
    for value in values:
        plain = unicodedata.normalize("NFKD", value.casefold()).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "-", plain).strip("-")[: _MAX_NAME - 5].strip("-") or "silo"
        name, number = stem, 1
        while name in names:
            number += 1
            name = f"{stem}-{number}"
        names.append(name)
    return names
