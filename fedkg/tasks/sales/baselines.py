"""The methods without privacy. All use the student's network, windows and validation, as `private` does."""

from collections.abc import Callable

from fedkg.task.base import Experiment
from fedkg.task.baselines import Weights, federated_averaging
from fedkg.task.model import Fit
from fedkg.tasks.sales.common.series import FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher
from fedkg.tasks.sales.common.windows import Windows, concatenate
from fedkg.tasks.sales.personal import student
from fedkg.tasks.sales.personal.fitting import StudentDataset
from fedkg.tasks.sales.personal.student_schema import student_schema


def pooled(experiment: Experiment) -> dict[str, Fit]:
    """One student on every silo's rows and columns. A column that a silo lacks is blank there."""
    settings, seed = experiment.context.settings, experiment.context.seed
    teacher = Teacher.from_state(FeatureSchema.shared(settings), experiment.train_shared())

    def train(silos: list[Windows]) -> Weights:
        return student.train(concatenate(silos), seed, step_factor=min(len(silos), 6))

    schema = student_schema(list(experiment.tables.values()), settings)
    return _fit_jointly(experiment, schema, teacher, train)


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
    teacher: Teacher | None,
    train: Callable[[list[Windows]], Weights],
) -> dict[str, Fit]:
    """All silos get the same weights, and each validates them for itself."""
    tables, seed = experiment.tables, experiment.context.seed
    silos = {name: StudentDataset(table, schema, teacher, seed) for name, table in tables.items()}
    trial, final = (train([each.training(final=final) for each in silos.values()]) for final in (False, True))
    return {name: dataset.validate(trial, final) for name, dataset in silos.items()}
