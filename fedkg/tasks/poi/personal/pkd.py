"""Personalised knowledge distillation (PKD). Validation chooses the loss and the ensemble's weights."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedkg.task.stage import State
from fedkg.tasks.poi.common import network
from fedkg.tasks.poi.common.examples import Examples
from fedkg.tasks.poi.common.scorer import SHARED, Scorer, cross_entropy, distillation_loss, prior_logits
from fedkg.tasks.poi.common.state_keys import UNITS, WEIGHTS
from fedkg.tasks.poi.personal.data_splits import DataSplits
from fedkg.tasks.poi.personal.optimising import minimise
from fedkg.tasks.poi.personal.ranker import PERSONAL_ARCHITECTURE, PersonalRanker

PERSONAL = Scorer(PERSONAL_ARCHITECTURE)

# All of these are tuned.
LOCAL_EPOCHS = 9
STUDENT_EPOCHS = 4
PKD_EPOCHS = 1
DECAY = 0.35
ADAPTING_RATE = 0.15
# A shared scorer is expected to know as much as a silo with one example for each of its users, up to this.
MAX_SHARED_EQUIVALENT = 3_000
# The standard deviation of the blend's Gaussian prior, so that a few held-out check-ins cannot decide alone.
BLEND_DEVIATION = 0.15


@dataclass(frozen=True)
class LossWeights:
    distillation: float = 0.0
    """The KL term's weight in the loss."""
    synthetic: float = 0.0
    """The synthetic examples' weight in the loss."""


LOSSES = (LossWeights(), LossWeights(distillation=0.5), LossWeights(distillation=0.5, synthetic=0.15))


class DistillationDataset:
    """Examples with their prior logits and a teacher's logits."""

    def __init__(self, examples: Examples, teacher: PersonalRanker | None = None) -> None:
        self.examples = examples
        self._prior = examples.scored_by(network.prior_logits)
        self._teacher = self._prior if teacher is None else examples.scored_by(teacher)

    def loss(self, weights: Tensor, rows: Tensor, distillation: float) -> Tensor:
        batch = self.examples[rows]
        logits = self._prior[rows] + PERSONAL(weights, batch)
        return distillation_loss(self._teacher[rows], logits, batch.label, distillation).mean()


def train(
    splits: DataSplits,
    state: State | None,
    previous: PersonalRanker | None,
    synthetic: Examples | None,
    *,
    distil: bool,
    seed: int,
) -> tuple[PersonalRanker, dict[str, float]]:
    """The ranker, and the metrics that say what validation chose."""
    shared = None if state is None else state[WEIGHTS]
    ranker = PersonalRanker() if shared is None else PersonalRanker(shared=shared.numpy())
    if splits.training is None:
        return ranker, {}
    equivalent = 0.0 if state is None else min(max(float(state[UNITS]), 0), MAX_SHARED_EQUIVALENT)
    share = equivalent / (equivalent + len(splits.training))
    # The prior mean of the blend: shared, local, student, and the correction among new places.
    expected = torch.tensor([share, (1 - share) / 2, (1 - share) / 2, share - share**3])

    real = DistillationDataset(splits.training)
    local, _ = _optimise(PERSONAL.start(seed), real, seed, LOCAL_EPOCHS, (1, 0))
    start = PERSONAL.start(seed + 1) if shared is None else PERSONAL.widened(SHARED, shared, seed + 1)
    pretrained, _ = _optimise(start, real, seed + 1, STUDENT_EPOCHS, (0.7, 0.35))
    ranker = replace(ranker, local=local.numpy(), blend=np.array([share, 1 - share, 0, 0], np.float32))

    # A first fit has no teacher but itself, from which only synthetic examples could teach anything.
    teacher, distil = previous or ranker, distil and (previous is not None or synthetic is not None)
    real = DistillationDataset(splits.training, teacher) if distil else real
    generated = None if synthetic is None else DistillationDataset(synthetic, teacher)
    outcomes = []
    for choice in LOSSES if distil else LOSSES[:1]:
        if choice.synthetic and generated is None:
            continue
        student, loss = _optimise(pretrained, real, seed + 2, PKD_EPOCHS, (0.35, 0), choice, generated)
        error, blend = _fit_blend(replace(ranker, student=student.numpy()), splits.held_out, expected)
        outcomes.append((error, replace(ranker, student=student.numpy(), blend=blend.numpy()), choice, loss))
    _, ranker, choice, loss = min(outcomes, key=lambda outcome: outcome[0])
    return ranker, {
        "pkd_loss": loss,
        "distillation_weight": choice.distillation,
        "synthetic_weight": choice.synthetic,
        "shared_weight": float(ranker.blend[0]),
    }


def adapted(ranker: PersonalRanker, training: Examples | None, seed: int) -> PersonalRanker:
    """The local and student scorers without the shared one, tuned on examples from another feature store."""
    scorers = [torch.tensor(each) for each in (ranker.local, ranker.student)]
    if training is not None:
        real = DistillationDataset(training)
        scorers = [_optimise(each, real, seed, 1, (ADAPTING_RATE, 0))[0] for each in scorers]
    local, student = (each.numpy() for each in scorers)
    return PersonalRanker(local=local, student=student, blend=np.array([0, 0.5, 0.5, 0], np.float32))


def _optimise(
    start: Tensor,
    real: DistillationDataset,
    seed: int,
    epochs: int,
    rates: tuple[float, float],
    choice: LossWeights = LOSSES[0],
    synthetic: DistillationDataset | None = None,
) -> tuple[Tensor, float]:
    rng = torch.Generator().manual_seed(seed)

    def loss(weights: Tensor, rows: Tensor) -> Tensor:
        on_real = real.loss(weights, rows, choice.distillation)
        if not choice.synthetic or synthetic is None:
            return on_real
        some = torch.randint(len(synthetic.examples), (len(rows) // 4 + 1,), generator=rng)
        return on_real.lerp(synthetic.loss(weights, some, 1.0), choice.synthetic)

    return minimise(loss, start, len(real.examples), epochs=epochs, rates=rates, decay=DECAY, rng=rng)


def _fit_blend(ranker: PersonalRanker, held_out: Examples | None, expected: Tensor) -> tuple[float, Tensor]:
    """The MAP blend on the held-out check-ins, by projected Newton steps. Returns its loss and the blend."""
    if held_out is None:
        return 0.0, expected
    prior = prior_logits(held_out)
    logits = (
        torch.from_numpy(ranker.ensemble_logits(held_out.features(), prior.numpy()))
        .permute(1, 2, 0)
        .contiguous()
    )
    visited = logits[torch.arange(len(held_out)), held_out.label].sum(0)
    precision = BLEND_DEVIATION**-2

    def error(blend: Tensor) -> float:
        penalty = precision * (blend - expected).square().sum() / 2
        return float(cross_entropy(prior + logits @ blend, held_out.label).sum() + penalty)

    # Newton's method would not recover from the saturated logits of a corrupted shared scorer.
    blend = min(expected, torch.tensor([0.0, 1.0, 0.0, 0.0]), key=error)
    for _ in range(5):
        weighted = (prior + logits @ blend).softmax(-1)[..., None] * logits
        means = weighted.sum(1)
        gradient = means.sum(0) - visited + precision * (blend - expected)
        covariance = weighted.flatten(0, 1).T @ logits.flatten(0, 1) - means.T @ means
        hessian = covariance + precision * torch.eye(len(blend))
        step = torch.linalg.solve(hessian, gradient)
        blend = min(((blend - part * step).clamp(min=0) for part in (0, 0.25, 1)), key=error)
    return error(blend), blend
