"""What the plan, the personal track and the baselines need of a shared model."""

import threading
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fedkg.errors import InputError
from fedkg.task.stage import Stage, State
from fedkg.task.tabular.columns import Declaration, TrainingSettings
from fedkg.task.tabular.common.objectives import Array
from fedkg.task.units import Rows

# Steps and fits run on several threads, and an encoder or its tokeniser may not allow that.
_ONE_ENCODER_CALL = threading.Lock()


class SharedModel(Protocol):
    """Its `Rows` are `numbers` and `categories`, each [rows, columns], `target`, and `features`."""

    def stage(self, settings: TrainingSettings, weight: float) -> Stage: ...

    def first_weights(self, seed: int, earlier: State | None = None) -> State: ...

    def scores(self, state: Mapping[str, Any], seed: int, rows: Rows) -> Array:
        """[rows, outputs]. The state's values may be NumPy arrays."""

    def own_influence(self, state: State, rows: Rows, unit: Array) -> Array | None:
        """[rows, outputs]: what training on each row's own unit added to its scores. None if unknown."""

    def train_locally(self, state: State, seed: int, rows: Rows) -> State:
        """One silo's part in a round of FedAvg."""


class HasFeatures(Protocol):
    def features(self, column: str, texts: Sequence[str]) -> Any: ...


def features_of(task: HasFeatures, declaration: Declaration, texts: Array) -> Array:
    """[rows, features] from the [rows, columns] texts of the columns that are declared with `features`."""
    blocks = [np.zeros((len(texts), 0), np.float32)]
    for column, cells in zip(declaration.featured, texts.T, strict=True):
        shape = len(texts), column.features or 0
        with _ONE_ENCODER_CALL:
            block = np.asarray(task.features(column.name, cells.tolist()) if len(cells) else np.zeros(shape))
        if block.shape != shape:
            raise InputError(f"features({column.name!r}, ...) gave the shape {block.shape}, not {shape}")
        blocks.append(block.astype(np.float32))
    return np.hstack(blocks)


def unit_hash(unit: str) -> int:
    """The same for an id in every job and refit."""
    return zlib.crc32(unit.encode(errors="replace"))


def is_held_out(unit: str) -> bool:
    """Whether a network leaves this unit out, in every job, so that its rows can measure the silo's gain."""
    return unit_hash(unit) % 8 == 0
