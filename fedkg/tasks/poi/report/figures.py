"""The charts in the next-place report."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedkg.reports.charts import GREY, MAP_ASPECT, Mark, Plot
from fedkg.reports.section import counted
from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.report import fidelity

_MAX_DOTS = 1_500
_MOVES_DRAWN = 20
_BUBBLE_AREA = 6_000
"""Of all of a map's bubbles together, in square pixels."""
_REAL, _SYNTHETIC = 1, 2
_WORDING = {
    "distance": ("Distance between check-ins", "km"),
    "time gap": ("Time between check-ins", "hours"),
    "radius of gyration": ("How far a user ranges", "km"),
    "revisit rate": ("A user's share of revisits", "share"),
}


def _map(catalog: Catalog, title: str, marks: Sequence[Mark]) -> Plot:
    """Frames all but the most outlying places, true to scale at their middle."""
    low, high = np.quantile([catalog.longitude, catalog.latitude], [0.003, 0.997], axis=1)
    middle = (low + high) / 2
    shape = np.array([MAP_ASPECT / max(np.cos(np.radians(middle[1])), 0.1), 1])
    half = shape * max(*((high - low) / shape), 1e-4) * 0.54
    (left, bottom), (right, top) = middle - half, middle + half
    return Plot(title=title, marks=marks, frame=(left, right, bottom, top))


def _places(catalog: Catalog) -> Mark:
    some = slice(None, None, len(catalog) // _MAX_DOTS + 1)
    return Mark("dots", catalog.longitude[some], catalog.latitude[some], size=2, colour=GREY, label="places")


def _bubbles(catalog: Catalog, weights: Array, colour: int) -> Mark:
    heaviest = np.argsort(-weights)[:_MAX_DOTS]
    shares = weights[heaviest].clip(0) / max(weights[heaviest].clip(0).sum(), 1e-9)
    sizes = np.sqrt(_BUBBLE_AREA * shares).clip(max=20)
    return Mark("dots", catalog.longitude[heaviest], catalog.latitude[heaviest], size=sizes, colour=colour)


def silo_map(catalog: Catalog, name: str, table: CheckIns) -> Plot:
    chosen = table.select(table.user % (len(table.users) // _MAX_DOTS + 1) == 0).located_by(catalog)
    located = chosen.select(np.isfinite(chosen.latitude))
    histories = np.split(np.column_stack([located.longitude, located.latitude]), located.starts[1:])[:-1]
    homes = np.array([np.median(history, axis=0) for history in histories]).reshape(-1, 2)
    users = Mark("dots", homes[:, 0], homes[:, 1], size=4, label="users")
    return _map(catalog, f"{name}: {counted(len(table.users), 'user')}", [_places(catalog), users])


def real_and_synthetic(
    catalog: Catalog, real: Mapping[str, Array], synthetic: Mapping[str, Array]
) -> list[Plot]:
    divergence = fidelity.divergences(real, synthetic)
    title = f"Synthetic check-ins: divergence {divergence['popularity']:.3f}"
    charts = [
        _map(catalog, "The silos' check-ins", [_bubbles(catalog, real["popularity"], _REAL)]),
        _map(catalog, title, [_bubbles(catalog, synthetic["popularity"], _SYNTHETIC)]),
    ]
    for name, edges in fidelity.EDGES.items():
        used = np.flatnonzero(real[name] + synthetic[name])
        bins = slice(used.min(initial=4), used.max(initial=8) + 1)
        ours, theirs = (100 * each[name][bins] / max(each[name].sum(), 1) for each in (real, synthetic))
        x, (title, unit) = np.arange(len(ours)), _WORDING[name]
        marks = [
            Mark("line", x, ours, colour=_REAL, label="the silos' users"),
            Mark("line", x, theirs, colour=_SYNTHETIC, label="synthetic users"),
        ]
        names = [f"{float(f'{edge:.2g}'):,g}" for edge in edges[bins]]
        title = f"{title}: divergence {divergence[name]:.3f}"
        charts.append(
            Plot(title=title, marks=marks, x_names=names, x_label=unit, y_label="%", from_zero=True)
        )
    return charts


def released_maps(catalog: Catalog, popularity: Array, paths: Sequence[Unit]) -> list[Plot]:
    charts = [_map(catalog, "Popularity", [_bubbles(catalog, popularity, _REAL)])]
    lines = [
        Mark(
            "line", unit.rows["longitude"][:_MOVES_DRAWN], unit.rows["latitude"][:_MOVES_DRAWN], colour=number
        )
        for number, unit in enumerate(paths, 1)
    ]
    return [*charts, _map(catalog, "Synthetic users", [_places(catalog), *lines])] if lines else charts
