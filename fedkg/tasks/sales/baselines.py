"""The methods without privacy. All use the student's network, windows and validation, as `private` does."""

from collections.abc import Callable, Mapping

import numpy as np

from fedkg.task.base import Experiment
from fedkg.task.model import Fit
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.series import Layout
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows, join
from fedkg.tasks.sales.data.table import SalesTable
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.fitting import Lessons
from fedkg.tasks.sales.personal.student_schema import student_layout


def pooled(experiment: Experiment) -> dict[str, Fit]:
    """One student on every silo's rows and columns. A column that a silo lacks is blank there."""
    tables, context, state = experiment.tables, experiment.context, experiment.train_shared()

    def learn(silos: list[Windows]) -> dict[str, Array]:
        return student.train(join(silos), context.seed, effort=min(len(silos), 6))

    layout = student_layout(list(tables.values()), context.settings)
    return _together(tables, layout, Teacher.of(Layout.shared(context.settings), state), context.seed, learn)


def fedavg(experiment: Experiment) -> dict[str, Fit]:
    """One network on the shared columns: local training, then an average weighted by row counts."""
    tables, context = experiment.tables, experiment.context
    rounds, rows = context.settings.rounds, [len(table) + 1 for table in tables.values()]

    def learn(silos: list[Windows]) -> dict[str, Array]:
        weights = student.train(silos[0], context.seed, effort=0)
        for seed in range(context.seed, context.seed + rounds):
            local = [student.train(seen, seed, effort=1 / rounds, start=weights) for seen in silos]
            weights = {
                name: np.average([each[name] for each in local], axis=0, weights=rows).astype(np.float32)
                for name in weights
            }
        return weights

    return _together(tables, Layout.shared(context.settings), None, context.seed, learn)


def _together(
    tables: Mapping[str, SalesTable],
    layout: Layout,
    teacher: Teacher | None,
    seed: int,
    learn: Callable[[list[Windows]], dict[str, Array]],
) -> dict[str, Fit]:
    """All silos get the same weights, and each validates them for itself."""
    silos = {name: Lessons.prepare(table, layout, teacher, seed) for name, table in tables.items()}
    trial, final = (learn([each.training(final=final) for each in silos.values()]) for final in (False, True))
    return {name: lessons.conclude(trial, final) for name, lessons in silos.items()}
