"""The methods without privacy. All use the student's network, windows and validation, as `private` does."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedkg.tasks.interface import Context, Fit
from fedkg.tasks.sales import personal, student
from fedkg.tasks.sales.own_columns import student_layout
from fedkg.tasks.sales.personal import Lessons
from fedkg.tasks.sales.series import Layout
from fedkg.tasks.sales.table import SalesTable
from fedkg.tasks.sales.teacher import Teacher
from fedkg.tasks.sales.windows import join
from fedkg.track import State


def train(
    method: str,
    tables: Mapping[str, SalesTable],
    context: Context,
    train_shared: Callable[[Sequence[SalesTable]], State],
) -> Mapping[str, Fit]:
    if method == "fedavg":
        return _fedavg(tables, context)
    state = None if method == "alone" else train_shared(list(tables.values()))
    if method == "pooled" and state is not None:
        return _pooled(tables, context, state)
    return {name: personal.fit(table, context, state, None) for name, table in tables.items()}


def _pooled(tables: Mapping[str, SalesTable], context: Context, state: State) -> dict[str, Fit]:
    """One student on every silo's rows and columns. A column that a silo lacks is blank there."""
    layout = student_layout(list(tables.values()), context.settings)
    teacher = Teacher.of(Layout.shared(context.settings), state)
    silos = {name: Lessons.prepare(table, layout, teacher, context.seed) for name, table in tables.items()}
    everything = join([lessons.training for lessons in silos.values()])
    weights = student.train(everything, context.seed, effort=min(len(silos), 6))
    return {name: lessons.conclude(weights) for name, lessons in silos.items()}


def _fedavg(tables: Mapping[str, SalesTable], context: Context) -> dict[str, Fit]:
    """One network on the shared columns: local training, then an average weighted by row counts."""
    layout, rounds = Layout.shared(context.settings), context.settings.rounds
    silos = {name: Lessons.prepare(table, layout, None, context.seed) for name, table in tables.items()}
    rows = [len(table) + 1 for table in tables.values()]
    weights = None
    for round_ in range(rounds):
        local = [
            student.train(lessons.training, context.seed + round_, effort=1 / rounds, start=weights)
            for lessons in silos.values()
        ]
        means = {name: np.average([each[name] for each in local], axis=0, weights=rows) for name in local[0]}
        weights = {name: mean.astype(np.float32) for name, mean in means.items()}
    assert weights is not None
    return {name: lessons.conclude(weights) for name, lessons in silos.items()}
