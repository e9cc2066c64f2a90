"""A silo's personal tabular model: predicting, saving and loading."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias

import numpy as np
import safetensors.numpy

from fedkg.service.settings import Settings
from fedkg.tables.options import Kind, ReadOptions
from fedkg.task.model import Model
from fedkg.task.result import Result
from fedkg.task.tabular.columns import Declaration
from fedkg.task.tabular.common.objectives import Array, expected
from fedkg.task.tabular.common.scales import TARGET_MOMENTS
from fedkg.task.tabular.common.shared_model import HasFeatures, SharedModel, features_of, unit_hash
from fedkg.task.tabular.data.declared import shared_rows
from fedkg.task.tabular.data.reading import read_rows
from fedkg.task.tabular.data.table import RowTable
from fedkg.task.tabular.personal.learners import FOLDS, load_trees
from fedkg.task.tabular.personal.schema import OwnColumn, OwnInputs, own_inputs

if TYPE_CHECKING:
    import pandas
    import polars

    Source: TypeAlias = str | Path | pandas.DataFrame | polars.DataFrame

_LINEAR = "personal.linear"
_FEATURE_ROWS = 256


class Predictor(HasFeatures, Protocol):
    """The task, as a model needs it."""

    def shared_model(self, declaration: Declaration) -> SharedModel: ...


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Result):
    """One entry for each row read, in their order."""

    unit_id: Array | None
    """None if the rows had no such column."""
    prediction: Array
    """The probability of the positive class, the most probable class, or the expected number."""
    probabilities: Mapping[str, Array]
    """For `multiclass`, by class."""

    def columns(self) -> dict[str, Array]:
        ids = {} if self.unit_id is None else {"unit_id": self.unit_id}
        by_class = {f"probability_{name}": values for name, values in self.probabilities.items()}
        return ids | {"prediction": self.prediction} | by_class

    def dates(self) -> dict[str, Array]:
        return {}


class Metadata(Settings):
    format: Literal[1] = 1
    declaration: Declaration
    seed: int
    kinds: dict[str, Kind]
    """The silo's columns that the model reads."""
    titles: dict[str, str]
    """Their names in the silo's file."""
    own_columns: tuple[OwnColumn, ...]
    target_moments: tuple[float, float]
    """The silo's mean and standard deviation of a regression target; otherwise 0 and 1."""
    weights: tuple[float, float, float] = (1, 0, 0)
    """Of the shared model's scores, the linear correction and the trees' correction."""
    bias: tuple[float, ...] = (0,)
    alone_weight: float = 0
    """Of the model that was fitted without the shared track, in a weighted mean with this one."""


@dataclass(frozen=True, eq=False, repr=False)
class TabularModel(Model):
    """A silo's personal model for a table, from `fedkg.simulate` or `fedkg.load`."""

    task: Predictor
    metadata: Metadata
    state: Mapping[str, Array]
    """The shared track's. Empty for a silo on its own."""
    linear: Array
    trees: tuple[Any, ...]
    alone: "TabularModel | None" = None

    def predict(self, rows: "Source", options: ReadOptions | None = None) -> Predictions:
        """Predict the target of each row.

        Args:
            rows: A file or frame with the columns that the model was trained on. Cells may be blank.
            options: How to read it, such as its column names. Detected by default.
        """
        return self.predict_table(read_rows(rows, options, self.metadata.kinds, self.metadata.titles))

    def predict_table(self, table: RowTable) -> Predictions:
        """`predict` for rows that have already been read."""
        classes, ids = self.metadata.declaration.classes, table.unit.texts() if table.names_units else None
        values = self.expected(table, self.features(table)).astype(np.float32)
        if self.metadata.declaration.objective != "multiclass":
            return Predictions(ids, values[:, 0], {})
        most_probable = np.array(classes, object)[values.argmax(1)]
        return Predictions(ids, most_probable, dict(zip(classes, values.T, strict=True)))

    def features(self, table: RowTable) -> Array:
        """The task's own features of each row, which may be slow to compute."""
        declaration = self.metadata.declaration
        texts = np.array([table.column(column.name).texts() for column in declaration.featured], object)
        batches = np.array_split(texts.reshape(len(texts), len(table)).T, len(table) // _FEATURE_ROWS + 1)
        return np.vstack([features_of(self.task, declaration, batch) for batch in batches])

    def expected(self, table: RowTable, features: Array, fold: Array | None = None) -> Array:
        """[rows, outputs]: probabilities, or numbers on the target's own scale."""
        mean, deviation = self.metadata.target_moments
        scores = self.scores(table, features, fold)
        return mean + deviation * expected(self.metadata.declaration.objective, scores)

    def scores(self, table: RowTable, features: Array, fold: Array | None = None) -> Array:
        """With `fold`, each row is scored only by the learners that were fitted without its fold."""
        inputs = own_inputs(self.metadata.own_columns, table, features)
        scores = self.stacked(self.shared_scores(table, features), inputs, fold)
        if self.alone:
            scores += self.metadata.alone_weight * (self.alone.stacked(0 * scores, inputs, fold) - scores)
        return scores

    def stacked(self, shared: Array, inputs: OwnInputs, fold: Array | None) -> Array:
        parts = [shared, *self.corrections(inputs, fold)]
        return np.asarray(np.tensordot(self.metadata.weights, parts, 1) + self.metadata.bias)

    def shared_scores(self, table: RowTable, features: Array) -> Array:
        declaration = self.metadata.declaration
        if not self.state:
            return np.zeros((len(table), declaration.outputs))
        rows = shared_rows(table, declaration) | {"features": features}
        scores = self.task.shared_model(declaration).scores(self.state, self.metadata.seed, rows)
        (mean, deviation), (own_mean, own_deviation) = (
            self.state[TARGET_MOMENTS],
            self.metadata.target_moments,
        )
        # A member can spoil the shared model, and no weight of 0 would undo an infinite score.
        return np.asarray(np.nan_to_num((mean + deviation * scores - own_mean) / own_deviation).clip(-50, 50))

    def corrections(self, inputs: OwnInputs, fold: Array | None = None) -> Array:
        """[2, rows, outputs]: the linear models', then the trees'."""
        count, outputs = len(inputs.for_trees), self.metadata.declaration.outputs
        corrections = np.zeros((2, count, outputs))
        for at in range(FOLDS):
            rows = np.arange(count) if fold is None else np.flatnonzero(fold == at)
            corrections[0, rows] += inputs.for_linear[rows] @ self.linear[at]
            if self.trees and len(rows):
                scores = self.trees[at].predict(inputs.for_trees[rows], raw_score=True, num_threads=1)
                corrections[1, rows] += scores.reshape(-1, outputs)
        return corrections / FOLDS if fold is None else corrections

    def write(self, folder: Path, stem: str = "tabular") -> None:
        (folder / f"{stem}.json").write_text(self.metadata.model_dump_json(), encoding="utf-8")
        arrays = {name: array.copy("C") for name, array in {**self.state, _LINEAR: self.linear}.items()}
        (folder / f"{stem}.safetensors").write_bytes(safetensors.numpy.save(arrays))
        for at, booster in enumerate(self.trees):
            (folder / f"{stem}-trees-{at}.txt").write_text(booster.model_to_string(), encoding="utf-8")
        if self.alone:
            self.alone.write(folder, "alone")

    @classmethod
    def read(cls, folder: Path, task: Predictor, stem: str = "tabular") -> Self:
        metadata = Metadata.parse((folder / f"{stem}.json").read_bytes(), folder / f"{stem}.json")
        state = safetensors.numpy.load_file(folder / f"{stem}.safetensors")
        files = sorted(folder.glob(f"{stem}-trees-*.txt"))
        trees = tuple(load_trees(file.read_text(encoding="utf-8")) for file in files)
        linear, alone = state.pop(_LINEAR), cls.read(folder, task, "alone") if metadata.alone_weight else None
        return cls(task, metadata, state, linear, trees, alone)


def folds_of(table: RowTable) -> Array:
    """By the unit's id, so that a unit's rows stay together, and in the same fold at every refit."""
    return table.unit.map(lambda unit: unit_hash(unit) % FOLDS, 0, int)
