"""The methods without privacy. All use the student's network, windows and validation, as `private` does."""

from collections.abc import Callable
from dataclasses import replace

from fedkg.task.base import Experiment
from fedkg.task.baselines import Weights, federated_averaging
from fedkg.task.model import Fit
from fedkg.task.stage import State
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.windows import Windows, concatenate
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.fitting import Silo, StudentDataset
from fedkg.tasks.sales.personal.panels import PanelLoader
from fedkg.tasks.sales.personal.student_schema import student_schema, with_closures


def pooled(experiment: Experiment) -> dict[str, Fit]:
    """One student on every silo's rows and columns. A column that a silo lacks is blank there."""
    settings, seed = experiment.context.settings, experiment.context.seed

    def train(silos: list[Windows]) -> Weights:
        return student.train(concatenate(silos), seed, step_factor=min(len(silos), 6))

    schema = student_schema(list(experiment.tables.values()), settings)
    return _fit_jointly(experiment, schema, experiment.train_shared(), train)


def fedavg(experiment: Experiment) -> dict[str, Fit]:
    """One network on the shared columns: local training, then an average weighted by row counts."""
    settings, seed = experiment.context.settings, experiment.context.seed
    sizes = [len(table) + 1 for table in experiment.tables.values()]

    def train_locally(weights: Weights, windows: Windows, number: int) -> Weights:
        return student.train(windows, seed + number, step_factor=1 / settings.rounds, initial=weights)

    def train(silos: list[Windows]) -> Weights:
        untrained = student.train(silos[0], seed, step_factor=0)
        return federated_averaging(untrained, silos, sizes, settings.rounds, train_locally)

    return _fit_jointly(experiment, FeatureSchema.shared(settings), None, train)


def _fit_jointly(
    experiment: Experiment,
    schema: FeatureSchema,
    state: State | None,
    train: Callable[[list[Windows]], Weights],
) -> dict[str, Fit]:
    """All silos get the same student, on the columns that help in any. Each has its own trees and blend."""
    silos = {name: Silo(table, experiment.context, state) for name, table in experiment.tables.items()}
    own = {name: silo.features(schema) for name, silo in silos.items()}
    kept = {column for features in own.values() for column in features.schema.columns}
    joint = schema.with_columns(column for column in schema.columns if column in kept)
    datasets = {}
    for name, silo in silos.items():
        panels = [
            panel
            for _, panel, _ in silo.split.panels(PanelLoader(silo.table, {c.name: c for c in joint.columns}))
        ]
        spare = tuple(column for column in own[name].spare if column not in kept)
        datasets[name] = StudentDataset(
            silo, replace(own[name], schema=with_closures(joint, panels), spare=spare)
        )
    trial, final = (
        train([_for_student(each.training(final=final)) for each in datasets.values()])
        for final in (False, True)
    )
    return {name: dataset.validate(trial, final) for name, dataset in datasets.items()}


def _for_student(windows: Windows) -> Windows:
    return {name: windows[name] for name in student.KEYS}
