"""The report's sections for a table: each column's effect, and calibration."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from fedkg.reports.charts import GREY, Mark, Plot
from fedkg.reports.section import Section
from fedkg.tables.names import key
from fedkg.task.stage import State
from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.additive import WEIGHTS, term_starts
from fedkg.task.tabular.common.objectives import Array, observed
from fedkg.task.tabular.common.scales import COUNTS, NO_EDGE, Scales
from fedkg.task.tabular.data.declared import targets
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.model import TabularModel, folds_of

_EFFECT_ROWS, _CALIBRATION_ROWS = 100, 2000
_CALIBRATION_GROUPS = 10
METRIC_MEANINGS = {
    "binary": "AUC is the chance that a positive row scores above a negative one: 0.5 is guessing, and "
    "higher is better.",
    "multiclass": "Log loss is large where the true class got a low probability, so lower is better.",
    "regression": "RMSE is the root of the mean squared error, in the target's units, so lower is better.",
}

Silos = Mapping[str, tuple[RowTable, TabularModel]]


def explain_scores(declaration: Declaration) -> list[str]:
    return [
        f"The target is {declaration.target}. {METRIC_MEANINGS[declaration.objective]} “Constant” gives "
        "every row the silo's average. Each row is scored by learners that were fitted without it."
    ]


def _sample(table: RowTable, count: int) -> RowTable:
    return table.select(np.random.default_rng(0).permutation(len(table))[:count])


def column_effects(table: RowTable, model: TabularModel) -> dict[str, float]:
    """Permutation importance: the mean absolute change in the prediction when one column is shuffled."""
    table, names = _sample(table, _EFFECT_ROWS), list(model.metadata.kinds)
    if not (count := len(table)):
        return {}
    # One copy of the sample as it is, then one for each column, in which it comes from the row before.
    plain = np.tile(np.arange(count), len(names) + 1)
    copy = np.repeat(np.arange(-1, len(names)), count)
    rows = {key(name): (plain - (copy == at)) % count for at, name in enumerate(names)}
    columns = {name: table.column(name).select(rows[key(name)]) for name in names}
    featured = model.metadata.declaration.featured
    blocks = np.split(model.features(table), list(accumulate(c.features or 0 for c in featured)), axis=1)
    sources = [*(rows.get(key(column.name), plain) for column in featured), plain]
    features = np.hstack([block[source] for block, source in zip(blocks, sources, strict=True)])
    copies = replace(table, unit=table.unit.select(plain), columns=columns)
    first, *shuffled = np.split(model.expected(copies, features, folds_of(copies)), len(names) + 1)
    return {
        name: float(np.abs(each - first).max(1).mean()) for name, each in zip(names, shuffled, strict=True)
    }


def effects_section(silos: Silos) -> Section:
    declaration = next(iter(silos.values()))[1].metadata.declaration
    effects: dict[str, list[float]] = {}
    for table, model in silos.values():
        for name, effect in column_effects(table, model).items():
            effects.setdefault(name, []).append(effect)
    shared = {key(column.name) for column in declaration.shared}
    what = f"the predicted {declaration.target}" if declaration.objective == "regression" else "a probability"
    return Section(
        title="Each column's effect",
        columns=["column", "shared", "silos", "mean effect", "least", "most"],
        rows=[
            [
                name,
                "yes" if key(name) in shared else "no",
                len(each),
                float(np.mean(each)),
                min(each),
                max(each),
            ]
            for name, each in sorted(effects.items(), key=lambda item: -np.mean(item[1]))
        ],
        lead=[
            f"How far {what} moves, on average, when the column's cells are shuffled between rows. It shows "
            "what the silos' personal models rely on, not what causes the outcome."
        ],
    )


def additive_section(declaration: Declaration, state: State) -> Section:
    """From the shared model's weights alone, so the coordinator's report has it too."""
    weights, scales, starts = state[WEIGHTS].numpy(), Scales.from_state(state), term_starts(declaration)
    counts = np.r_[0, state[COUNTS].numpy()] + 1e-9
    rows: list[tuple[str, float, str, str]] = []
    labels = [
        ["blank", *(f"from {edge:.4g}" for edge in (column.low, *edges[edges < NO_EDGE]))]
        for column, edges in zip(declaration.numbers, scales.edges, strict=True)
    ] + [
        [
            "blank",
            *(c.values or (f"bucket {at}" for at in range(1, c.categories))),
            *["other"] * bool(c.values),
        ]
        for c in declaration.texts
    ]
    for column, names, start in zip(
        (*declaration.numbers, *declaration.texts), labels, starts[1:], strict=False
    ):
        span = slice(start, start + len(names))
        spreads = np.sqrt(np.average(np.square(weights[span]), 0, counts[span]))
        seen = np.flatnonzero(counts[span] >= min(1, counts[span].max()))
        effects = weights[span][seen, spreads.argmax()]
        lowest, highest = names[seen[effects.argmin()]], names[seen[effects.argmax()]]
        rows.append((column.name, float(spreads.max()), lowest, highest))
    unit = "standard deviations of the target" if declaration.objective == "regression" else "log-odds"
    which = " Each row is for the class that the column moves most." * (declaration.objective == "multiclass")
    rows.sort(key=lambda row: -row[1])
    return Section(
        title="The shared model",
        columns=["column", "effect", "lowest at", "highest at"],
        rows=rows,
        lead=[
            "How much each shared column moves the shared model's prediction, and where it pulls it lowest "
            "and highest. The effect is the standard deviation of the column's term over the rows, in "
            f"{unit}.{which}"
        ],
    )


def calibration_section(silos: Silos) -> Section:
    pairs = np.hstack([_predicted_and_observed(*silo) for silo in silos.values()])
    groups = np.array_split(pairs[:, np.argsort(pairs[0])], _CALIBRATION_GROUPS, axis=1)
    predicted, seen = np.array([group.mean(1) for group in groups if group.size]).reshape(-1, 2).T
    marks = [
        Mark("line", predicted, predicted, colour=GREY, label="perfect calibration"),
        Mark("dots", predicted, seen, size=7, label="a tenth of the rows"),
    ]
    text = (
        "All silos' predictions in ten groups, from low to high, against each group's mean outcome. The "
        "nearer the dots are to the line, the more a prediction can be taken at its word."
    )
    chart = Plot(title="Observed against predicted", marks=marks, x_label="predicted", y_label="observed")
    return Section(title="Calibration", lead=[text], charts=[chart])


def _predicted_and_observed(table: RowTable, model: TabularModel) -> Array:
    table, declaration = _sample(table, _CALIBRATION_ROWS), model.metadata.declaration
    target = targets(table, declaration)
    predicted = model.expected(table, model.features(table), folds_of(table))
    both = np.array([predicted, observed(declaration.objective, target, declaration.outputs)])
    return both[:, ~np.isnan(target)].reshape(2, -1)


def sample_section(table: RowTable, model: TabularModel) -> Section:
    table, target = _sample(table, 5), model.metadata.declaration.target
    columns = {name: table.column(name).texts() for name in [*list(model.metadata.kinds)[:4], target]}
    predictions = model.predict_table(table).prediction.tolist()
    rows = list(zip(*columns.values(), predictions, strict=True))
    return Section(title="Some of the first silo's rows", columns=[*columns, "prediction"], rows=rows)
