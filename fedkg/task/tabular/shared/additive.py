"""The additive model as a `SharedModel`. Scoring loads no torch, so that `fedkg predict` starts quickly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkg.task.stage import Stage, State
from fedkg.task.tabular.columns import Declaration, TrainingSettings
from fedkg.task.tabular.common.additive import LEVERAGE, WEIGHTS, Terms, additive_scores, term_starts
from fedkg.task.tabular.common.objectives import Array, expected, observed
from fedkg.task.units import Rows

_STEPS_PER_ROUND = 4
# Relative to a row whose residual is 1. Tuned.
_CLIP = {"binary": 0.6, "multiclass": 0.8, "regression": 1.0}
_LOCAL_EPOCHS, _LOCAL_BATCH, _LOCAL_RATE = 2, 64, 0.1


@dataclass(frozen=True)
class Additive:
    declaration: Declaration

    def stage(self, settings: TrainingSettings, weight: float) -> Stage:
        from fedkg.task.tabular.shared.additive_training import AdditiveTraining

        return AdditiveTraining(
            name="model",
            rounds=settings.rounds,
            steps=settings.steps or _STEPS_PER_ROUND,
            weight=weight,
            clip=_CLIP[self.declaration.objective],
            declaration=self.declaration,
        )

    def first_weights(self, seed: int, earlier: State | None = None) -> State:
        import torch

        from fedkg.task.tabular.shared.additive_training import continued

        shape = int(term_starts(self.declaration)[-1]), self.declaration.outputs
        return continued(earlier) if earlier else {name: torch.zeros(shape) for name in (WEIGHTS, LEVERAGE)}

    def scores(self, state: Mapping[str, Any], seed: int, rows: Rows) -> Array:
        return additive_scores(self.declaration, state, Terms.of(self.declaration, state).index(rows))

    def own_influence(self, state: State, rows: Rows, unit: Array) -> Array:
        from fedkg.task.tabular.shared.additive_training import own_influence

        return own_influence(self.declaration, state, rows, unit, _CLIP[self.declaration.objective])

    def train_locally(self, state: State, seed: int, rows: Rows) -> State:
        """Minibatch Adagrad."""
        import torch

        declaration, terms = self.declaration, Terms.of(self.declaration, state)
        index, target = terms.index(rows), rows["target"]
        if declaration.objective == "regression":
            target = terms.scales.standardised_target(target)
        wanted = observed(declaration.objective, target, declaration.outputs)
        weights, rng = state[WEIGHTS].double().numpy(), np.random.default_rng(seed)
        squares = np.ones_like(weights)
        for _ in range(_LOCAL_EPOCHS):
            for batch in np.array_split(rng.permutation(len(index)), len(index) // _LOCAL_BATCH + 1):
                scores = additive_scores(declaration, {**state, WEIGHTS: weights}, index[batch])
                gradient = np.zeros_like(weights)
                residuals = expected(declaration.objective, scores) - wanted[batch]
                np.add.at(gradient, index[batch], residuals[:, None])
                squares += np.square(gradient)
                weights -= _LOCAL_RATE * gradient / np.sqrt(squares)
        return {WEIGHTS: torch.from_numpy(weights).float()}
