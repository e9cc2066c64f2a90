"""The stage that trains the additive model on released gradients."""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedkg.task.context import Context
from fedkg.task.padding import bucket_length, padded
from fedkg.task.stage import COORDINATOR_ONLY, Batch, Inputs, SparseGradient, Stage, State, Step, Total
from fedkg.task.tabular.columns import Declaration, Objective
from fedkg.task.tabular.common.additive import (
    LEVERAGE,
    WEIGHTS,
    Terms,
    additive_scores,
    base_scores,
    term_starts,
)
from fedkg.task.tabular.common.objectives import Array, expected, observed
from fedkg.task.tabular.common.scales import CLASS_COUNTS, COUNT_NOISE, COUNTS, Scales
from fedkg.task.tabular.shared.backfitting import AVERAGED, Backfitting, Design, Observation
from fedkg.task.units import Rows, Unit

_OPTIMISER, _AVERAGE = f"{COORDINATOR_ONLY}backfitting.", f"{COORDINATOR_ONLY}average."
_PRECISION, _EARLIER_WEIGHTS = _AVERAGE + "precision", _AVERAGE + "earlier"
_ROWS_KEPT = 64
_MAX_LOSS, _MAX_LEVERAGE = 4.0, 10.0
# Of the curvature, which is released beside the gradient.
_CURVATURE_WEIGHT = 0.25


@dataclass(frozen=True, kw_only=True)
class AdditiveTraining(Stage[tuple[Terms, bool]]):
    declaration: Declaration

    def prepare(self, context: Context, state: State) -> tuple[Terms, bool]:
        return Terms.of(self.declaration, state), self.declaration.objective == "regression"

    @staticmethod
    def encode(prepared: tuple[Terms, bool], unit: Unit, rng: np.random.Generator) -> Inputs | None:
        (terms, regression), rows = prepared, unit.rows
        if not (count := len(rows["target"])):
            return None
        if count > _ROWS_KEPT:
            kept, count = rng.permutation(count)[:_ROWS_KEPT], _ROWS_KEPT
            rows = {name: column[kept] for name, column in rows.items()}
        target = terms.scales.standardised_target(rows["target"]) if regression else rows["target"]
        length = bucket_length(count, _ROWS_KEPT)
        # The padding has only the intercept's index, which is 0.
        return {"terms": padded(terms.index(rows), length), "target": padded(target, length)}

    def query(self, context: Context, state: State) -> SparseGradient:
        base = torch.from_numpy(base_scores(self.declaration, state))
        scales = torch.from_numpy(_term_scales(state))
        gradient = partial(_gradient, self.declaration.objective, state[WEIGHTS].double(), base, scales)
        return SparseGradient(state[WEIGHTS].numel() + len(base), gradient, max_loss=_MAX_LOSS)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is not None:
            state = self._stepped(state, total)
            if step.in_stage + 1 >= (1 - AVERAGED) * self.total_steps:
                precision = max(total.units, 1) ** 2 / max(total.deviation, 1e-6) ** 2
                state = _add_to_average(state, state[WEIGHTS], precision)
        if not step.ends_stage or _AVERAGE + "weights" not in state:
            return state
        if _EARLIER_WEIGHTS in state:
            # No more than this job's own, since the earlier rows may be out of date.
            precision = min(float(state[_EARLIER_WEIGHTS + "_precision"]), float(state[_PRECISION]))
            state = _add_to_average(state, state[_EARLIER_WEIGHTS], precision)
        return {**state, WEIGHTS: state[_AVERAGE + "weights"].clone()}

    def _stepped(self, state: State, total: Total) -> State:
        weights, scales = state[WEIGHTS].double().numpy(), _term_scales(state)
        if _OPTIMISER + "rate" in state:
            arrays = {each.name: state[_OPTIMISER + each.name].numpy() for each in fields(Backfitting)[1:]}
            optimiser = Backfitting(weights=weights, **arrays)
        else:
            optimiser = Backfitting.start(weights)
        gradient, curvature = np.split(total.vector.double().numpy(), [weights.size])
        regression = self.declaration.objective == "regression"
        design = Design(
            starts=term_starts(self.declaration),
            bins=Scales.from_state(state).bin_counts,
            counts=_term_counts(state),
            averaged_steps=AVERAGED * self.total_steps,
        )
        seen = Observation(
            gradient=gradient.reshape(weights.shape) / scales[:, None],
            noise_variance=np.square(total.deviation / scales),
            curvature=(np.maximum(curvature, 0) + total.deviation + 1e-3) / _CURVATURE_WEIGHT,
            dispersion=float(np.clip(2 * total.loss / max(total.units, 1), 0.05, 1)) if regression else 1.0,
        )
        moved = {name: torch.tensor(array) for name, array in vars(optimiser.step(design, seen)).items()}
        return {
            **state,
            WEIGHTS: moved.pop("weights").float(),
            LEVERAGE: moved["leverage"].clamp(max=_MAX_LEVERAGE).float(),
            **{_OPTIMISER + n: t for n, t in moved.items()},
        }


def continued(earlier: State) -> State:
    """Start from the earlier job's weights, and average them into the result by their precision."""
    state = {WEIGHTS: earlier[WEIGHTS], LEVERAGE: earlier[LEVERAGE]}
    if _PRECISION in earlier:
        state |= {_EARLIER_WEIGHTS: earlier[WEIGHTS], _EARLIER_WEIGHTS + "_precision": earlier[_PRECISION]}
    return state


def own_influence(declaration: Declaration, state: State, rows: Rows, unit: Array, clip: float) -> Array:
    """[rows, outputs]: the part of each row's scores that its own unit's gradient put there.

    This is approximate leave-one-out: each weight moved by its leverage times the unit's clipped gradient.
    """
    terms, objective = Terms.of(declaration, state), declaration.objective
    index, target = terms.index(rows), rows["target"]
    target = terms.scales.standardised_target(target) if objective == "regression" else target
    predicted = expected(objective, additive_scores(declaration, state, index))
    residuals = predicted - observed(objective, target, declaration.outputs)
    size, units = len(state[WEIGHTS]), unit.max(initial=0) + 1
    pairs, pair = np.unique(unit.astype(np.int64)[:, None] * size + index, return_inverse=True)
    (owner, term), gradient = np.divmod(pairs, size), np.zeros((len(pairs), declaration.outputs))
    np.add.at(gradient, pair, residuals[:, None])
    squares = np.bincount(owner, np.square(gradient * _term_scales(state)[term, None]).sum(1), units)
    moves = (
        -gradient * state[LEVERAGE].numpy()[term] * (clip / np.maximum(np.sqrt(squares), clip))[owner, None]
    )
    return np.asarray(sum(moves[column] for column in pair.T))


def _add_to_average(state: State, weights: Tensor, precision: float) -> State:
    whole = float(state.get(_PRECISION, 0.0)) + precision
    average = state.get(_AVERAGE + "weights", weights).lerp(weights, precision / whole)
    return {**state, _AVERAGE + "weights": average, _PRECISION: torch.tensor(whole, dtype=torch.float64)}


def _term_counts(state: State) -> Array:
    rows = max(float(state[CLASS_COUNTS].sum()), 1)
    return np.asarray(np.r_[rows, np.maximum(state[COUNTS].numpy(), 0)])


def _term_scales(state: State) -> Array:
    """[terms]: the factor on each term's gradient before clipping. A row's factors have a norm of about 1.

    Rare terms get more of that norm, so less noise. The fourth root minimises the summed squared error in
    the rows' scores.
    """
    counts = _term_counts(state)
    scales = (counts + 1 + 3 * abs(float(state[COUNT_NOISE]))) ** -0.25
    return np.asarray(scales / np.sqrt(np.square(scales) @ counts / counts[0]))


def _gradient(
    objective: Objective, weights: Tensor, base: Tensor, scales: Tensor, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Of each unit's summed loss, followed by its curvature in the intercept. The loss is its rows' mean."""
    terms, target, outputs = batch["terms"], batch["target"][..., None], len(base)
    scores, real = weights[terms].sum(2) + base, terms[..., -1:] > 0
    if objective == "regression":
        residuals, curvature = scores - target, torch.ones_like(scores)
        losses = residuals.square() / 2
    else:
        binary = objective == "binary"
        predicted = scores.sigmoid() if binary else scores.softmax(2)
        observed = target if binary else (target == torch.arange(outputs)).double()
        residuals, curvature = predicted - observed, predicted * (1 - predicted)
        losses = (
            functional.softplus(scores) - target * scores if binary else -observed * scores.log_softmax(2)
        )
    values = (residuals * real)[:, :, None] * scales[terms][..., None]
    index = terms[..., None] * outputs + torch.arange(outputs)
    last = (weights.numel() + torch.arange(outputs)).expand(len(batch), -1)
    return (
        torch.cat([index.flatten(1), last], 1),
        torch.cat([values.flatten(1), _CURVATURE_WEIGHT * (curvature * real).sum(1)], 1),
        (losses * real).sum((1, 2)) / real.sum((1, 2)).clamp(min=1),
    )
