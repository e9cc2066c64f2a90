"""Synthetic silos for any declaration: the target is a noisy additive function of the columns."""

from pathlib import Path
from typing import Any

import numpy as np

from fedkg.tables.folder import write_folder
from fedkg.task.tabular.columns import DEFAULT_RANGE, Declaration, SharedColumn
from fedkg.task.tabular.common.objectives import Array

_USERS = {"north": 1200, "east": 600, "south": 300, "west": 100}
_WORDS = ("good", "late", "broken", "friendly", "cheap", "slow", "helpful", "wrong")
_BLANK_SHARE = 0.02
_SIGNAL = 2.5


def write_demo_data(folder: Path, declaration: Declaration) -> None:
    """Users have one to three rows. Each silo also has a column of its own that bears on the target."""
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(sum(_USERS.values())), rng.choice([1, 1, 1, 2, 3], sum(_USERS.values())))
    silo = np.repeat(list(_USERS), list(_USERS.values()))[user]
    columns: dict[str, Any] = {"unit_id": np.char.add("user-", user.astype(str))}
    scores = np.zeros((len(user), declaration.outputs))
    for column in declaration.shared:
        cells, effect = _column(column, scores.shape, rng)
        blank = rng.random(len(user)) < _BLANK_SHARE
        columns[column.name] = np.where(blank, np.array(None), cells)
        scores += effect * ~blank[:, None]
    own = rng.standard_normal(len(user)).round(2)
    scores = _SIGNAL * (scores - scores.mean(0)) / np.maximum(scores.std(0), 1e-9)
    scores[:, 0] += own
    columns[declaration.target] = _target(declaration, scores, rng)
    silos = (
        (name, {title: cells[silo == name] for title, cells in (columns | {f"{name}_score": own}).items()})
        for name in _USERS
    )
    write_folder(folder, silos, {})


def _column(column: SharedColumn, shape: tuple[int, ...], rng: np.random.Generator) -> tuple[Array, Array]:
    """The cells, and their [rows, outputs] effect on the scores."""
    rows, outputs = shape
    if column.kind == "number":
        position = rng.beta(2, 3, rows)
        effect = np.sin(position[:, None] * rng.uniform(3, 7, outputs) + rng.uniform(0, 2 * np.pi, outputs))
        return _within((column.low, column.high), position), effect
    if column.features:
        words = rng.integers(len(_WORDS), size=(rows, 3))
        texts = [" ".join(_WORDS[word] for word in each) for each in words]
        return np.array(texts, object), rng.standard_normal((len(_WORDS), outputs))[words].mean(1)
    values = np.array(column.values or [f"{column.name}-{letter}" for letter in "abcdefgh"], object)
    frequency = 1 / np.arange(1, len(values) + 1)
    codes = rng.choice(len(values), rows, p=frequency / frequency.sum())
    return values[codes], 0.7 * rng.standard_normal((len(values), outputs))[codes]


def _within(declared: tuple[float, float], position: Array) -> Array:
    """Positions from 0 to 1 in a declared range, to about three digits of its width."""
    low, high = (0.0, 100.0) if declared == DEFAULT_RANGE else declared
    digits = max(2 - int(np.floor(np.log10(high - low))), 0)
    values = (low + (high - low) * position).round(digits).clip(low, high)
    return np.asarray(values if digits or low % 1 or high % 1 else values.astype(int))


def _target(declaration: Declaration, scores: Array, rng: np.random.Generator) -> Array:
    if declaration.objective == "regression":
        position = 0.5 + (scores[:, 0] + rng.standard_normal(len(scores))) / 25
        return _within(declaration.target_range, position.clip(0, 1))
    logits = np.c_[np.ones(len(scores)), scores] if declaration.objective == "binary" else scores
    classes = np.array(declaration.classes or ("0", "1"), object)
    return np.asarray(classes[(logits + rng.gumbel(size=logits.shape)).argmax(1)])
