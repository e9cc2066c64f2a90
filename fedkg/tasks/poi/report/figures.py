"""The figures in the next-place report."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedkg.task.units import Unit
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal.evaluation import Validation
from fedkg.tasks.poi.report import fidelity

_WIDTH = 10
_MAX_DOTS = 4_000
_MOVES_DRAWN = 20
_GREY, _BLUE, _ORANGE = "#c3cad1", "#1f77b4", "#e8802a"
_RECOMMENDERS = {"most visited": _GREY, "shared": _ORANGE, "personal": _BLUE}
_AXIS_LABELS = {
    "distance": "km between check-ins",
    "time gap": "hours between check-ins",
    "radius of gyration": "a user's radius of gyration, km",
    "revisit rate": "a user's share of revisits",
}


def _map(figure: Figure, box: tuple[float, float, float, float], catalog: Catalog, title: str = "") -> Axes:
    """Empty axes that frame all but the most outlying places, true to scale at their middle."""
    axes = figure.add_axes(box, xticks=[], yticks=[], title=title)
    low, high = np.quantile([catalog.longitude, catalog.latitude], [0.003, 0.997], axis=1)
    middle = (low + high) / 2
    inches = figure.get_size_inches() * box[2:] / [max(np.cos(np.radians(middle[1])), 0.1), 1]
    half = inches * max(*((high - low) / inches), 1e-4) * 0.54
    axes.set(xlim=middle[0] + half[0] * np.array([-1, 1]), ylim=middle[1] + half[1] * np.array([-1, 1]))
    axes.spines[:].set_color(_GREY)
    return axes


def _places(axes: Axes, catalog: Catalog) -> None:
    some = slice(None, None, len(catalog) // (3 * _MAX_DOTS) + 1)
    axes.plot(catalog.longitude[some], catalog.latitude[some], ".", color=_GREY, markersize=2.5)


def _bubbles(axes: Axes, catalog: Catalog, weights: Array, colour: str) -> None:
    heaviest = np.argsort(-weights)[:_MAX_DOTS]
    areas = weights[heaviest] * (6_000 / max(weights[heaviest].sum(), 1e-9))
    axes.scatter(
        catalog.longitude[heaviest], catalog.latitude[heaviest], areas, colour, alpha=0.5, linewidths=0
    )


def silo_map(catalog: Catalog, tables: Mapping[str, CheckIns]) -> Figure:
    figure = Figure(figsize=(_WIDTH, 5))
    axes = _map(figure, (0.01, 0.02, 0.72, 0.96), catalog)
    _places(axes, catalog)
    dots = []
    for number, table in enumerate(tables.values()):
        located = table.located_by(catalog)
        located = located.select(np.isfinite(located.latitude))
        histories = np.split(np.column_stack([located.longitude, located.latitude]), located.starts[1:])[:-1]
        some = histories[:: len(histories) * len(tables) // _MAX_DOTS + 1]
        homes = np.array([np.median(history, axis=0) for history in some]).reshape(-1, 2)
        dots += axes.plot(*homes.T, "o^sD"[number // 10 % 4], markersize=4, markeredgewidth=0, alpha=0.8)
    labels = [f"{name[:20]}: {len(table.users):,} users" for name, table in tables.items()]
    figure.legend(
        dots[:20], labels[:20], loc="upper left", bbox_to_anchor=(0.73, 1), frameon=False, markerscale=2
    )
    return figure


def accuracy_bars(validation: Mapping[str, Validation]) -> Figure:
    height = 1 + 0.35 * len(validation)
    figure = Figure(figsize=(_WIDTH, height))
    figure.subplots_adjust(0.13, 0.3 / height, 0.84, 1 - 0.35 / height, wspace=0.08)
    shown = [recommender for recommender in _RECOMMENDERS if recommender in next(iter(validation.values()))]
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, part, metric, title in [
        (left, "revisits", "acc1", "Revisits, Acc@1"),
        (right, "new", "acc10", "New places, Acc@10"),
    ]:
        for number, recommender in enumerate(shown):
            values = [getattr(silo[recommender][part], metric) for silo in validation.values()]
            thickness = 0.8 / len(shown)
            at = np.arange(len(values)) - 0.4 + (number + 0.5) * thickness
            axes.barh(at, values, thickness, color=_RECOMMENDERS[recommender], label=recommender)
        axes.set(title=title, xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    left.set_yticks(range(len(validation)), [name[:16] for name in validation])
    left.invert_yaxis()
    right.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def real_and_synthetic(catalog: Catalog, real: Mapping[str, Array], synthetic: Mapping[str, Array]) -> Figure:
    figure = Figure(figsize=(_WIDTH, 5.8))
    divergence = fidelity.divergences(real, synthetic)
    for left, histograms, colour, title in [
        (0.02, real, _BLUE, "The silos' check-ins"),
        (0.51, synthetic, _ORANGE, f"Synthetic check-ins, JS {divergence['popularity']:.3f}"),
    ]:
        axes = _map(figure, (left, 0.42, 0.47, 0.52), catalog, title)
        _bubbles(axes, catalog, histograms["popularity"], colour)
    for number, (name, edges) in enumerate(fidelity.EDGES.items()):
        axes = figure.add_axes((0.02 + 0.245 * number, 0.09, 0.225, 0.25), yticks=[])
        axes.set_title(f"JS {divergence[name]:.3f}", fontsize=10)
        axes.set_xlabel(_AXIS_LABELS[name], fontsize=9)
        # Evenly spaced bins with a few labels cost far less to draw than a logarithmic axis.
        axes.stairs(real[name] / max(real[name].sum(), 1), fill=True, color=_BLUE, alpha=0.45)
        axes.stairs(synthetic[name] / max(synthetic[name].sum(), 1), color=_ORANGE, linewidth=1.8)
        ticks = np.arange(0, len(edges) - 1, 4 if edges[0] else 3)
        axes.set_xticks(ticks, [f"{edge:g}" for edge in edges[ticks]], fontsize=9)
        used = np.flatnonzero(real[name] + synthetic[name])
        axes.set_xlim(used.min(initial=4) - 1, used.max(initial=10) + 2)
        axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


def released_map(catalog: Catalog, popularity: Array, paths: Sequence[Unit]) -> Figure:
    figure = Figure(figsize=(_WIDTH, 4))
    popular = _map(figure, (0.02, 0.02, 0.47 if paths else 0.96, 0.89), catalog, "Popularity")
    _bubbles(popular, catalog, popularity, _BLUE)
    if paths:
        axes = _map(figure, (0.51, 0.02, 0.47, 0.89), catalog, "Synthetic users")
        _places(axes, catalog)
        for unit in paths:
            rows = unit.rows
            axes.plot(rows["longitude"][:_MOVES_DRAWN], rows["latitude"][:_MOVES_DRAWN], ".-", linewidth=0.8)
    return figure
