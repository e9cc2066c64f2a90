"""Trains a silo's own scorers, and lets validation choose how much to distil, to mix in and to trust."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedkg.tasks.poi.common.candidate_sampling import Examples
from fedkg.tasks.poi.common.scorer import SHARED, distillation_loss, prior_logits, surprise
from fedkg.tasks.poi.personal.data_splits import DataSplits
from fedkg.tasks.poi.personal.ranker import PERSONAL, PersonalRanker

LOCAL_EPOCHS = 9
STUDENT_EPOCHS = 4
PKD_EPOCHS = 1
MAX_STEPS_AN_EPOCH = 600
RATE = 0.05
DECAY = 0.35
"""The part of each weight that an epoch at the full rate takes away."""
# With so many examples of its own, a silo is expected to know as much as the shared scorer does.
SHARED_WORTH = 3_000
# How far validation is expected to move the blend. It keeps a few held-out check-ins from deciding alone.
BLEND_DEVIATION = 0.15


@dataclass(frozen=True)
class Recipe:
    distillation: float = 0.0
    """The KL term's weight in the loss."""
    synthetic: float = 0.0
    """The synthetic examples' weight in the loss."""


RECIPES = (Recipe(), Recipe(distillation=0.5), Recipe(distillation=0.5, synthetic=0.15))


class DistillationDataset:
    """Examples with their first guesses and a teacher's logits."""

    def __init__(self, examples: Examples, teacher: PersonalRanker | None = None) -> None:
        self.examples = examples
        parts = [examples[start : start + 2048] for start in range(0, len(examples), 2048)]
        self._guess = torch.cat([prior_logits(part) for part in parts])
        self._taught = self._guess if teacher is None else torch.cat([teacher(part) for part in parts])

    def loss(self, weights: Tensor, rows: Tensor, distillation: float) -> Tensor:
        batch = self.examples[rows]
        logits = self._guess[rows] + PERSONAL(weights, batch)
        return distillation_loss(self._taught[rows], logits, batch.label, distillation).mean()


def train(
    lessons: DataSplits,
    shared: Tensor | None,
    previous: PersonalRanker | None,
    synthetic: Examples | None,
    *,
    distil: bool,
    seed: int,
) -> tuple[PersonalRanker, dict[str, float]]:
    """The ranker, and what validation chose."""
    ranker = PersonalRanker() if shared is None else PersonalRanker(shared=shared)
    if lessons.training is None:
        return ranker, {}
    count = len(lessons.training)
    trust = 0.0 if shared is None else SHARED_WORTH / (SHARED_WORTH + count)
    expected = torch.tensor([trust, (1 - trust) / 2, (1 - trust) / 2, trust - trust**3])

    real = DistillationDataset(lessons.training)
    local, _ = _descend(PERSONAL.start(seed), real, seed, LOCAL_EPOCHS, (1, 0))
    start = PERSONAL.start(seed + 1) if shared is None else PERSONAL.widened(SHARED, shared, seed + 1)
    trunk, _ = _descend(start, real, seed + 1, STUDENT_EPOCHS, (0.7, 0.35))
    ranker = replace(ranker, local=local, blend=torch.tensor([trust, 1 - trust, 0, 0]))

    teacher = previous or ranker
    real = DistillationDataset(lessons.training, teacher) if distil else real
    made_up = None if synthetic is None else DistillationDataset(synthetic, teacher)
    outcomes = []
    for recipe in RECIPES if distil else RECIPES[:1]:
        if recipe.synthetic and made_up is None:
            continue
        student, loss = _descend(trunk, real, seed + 2, PKD_EPOCHS, (0.35, 0), recipe, made_up)
        error, blend = _blend(replace(ranker, student=student), lessons.held_out, expected)
        outcomes.append((error, replace(ranker, student=student, blend=blend), recipe, loss))
    _, ranker, recipe, loss = min(outcomes, key=lambda outcome: outcome[0])
    return ranker, {
        "pkd_loss": loss,
        "distillation_weight": recipe.distillation,
        "synthetic_weight": recipe.synthetic,
        "shared_weight": float(ranker.blend[0]),
    }


def _descend(
    start: Tensor,
    real: DistillationDataset,
    seed: int,
    epochs: int,
    rates: tuple[float, float],
    recipe: Recipe = RECIPES[0],
    synthetic: DistillationDataset | None = None,
) -> tuple[Tensor, float]:
    """The weights and the last epoch's loss. The rate falls between the two given parts of `RATE`."""
    draws = torch.Generator().manual_seed(seed)
    count = len(real.examples)
    size = min(max(count // 16, 32), 256)
    per_epoch = min(math.ceil(count / size), MAX_STEPS_AN_EPOCH)
    batches = [
        rows for _ in range(epochs) for rows in torch.randperm(count, generator=draws).split(size)[:per_epoch]
    ]
    rate = RATE * math.sqrt(size / 256)
    weights = start.clone().requires_grad_()
    optimiser = torch.optim.AdamW([weights], weight_decay=DECAY / per_epoch / rate, fused=True)
    losses = []
    for rows, part in zip(batches, torch.linspace(*rates, len(batches) + 1).tolist(), strict=False):
        loss = real.loss(weights, rows, recipe.distillation)
        if recipe.synthetic and synthetic is not None:
            some = torch.randint(len(synthetic.examples), (size // 4,), generator=draws)
            loss = loss.lerp(synthetic.loss(weights, some, 1.0), recipe.synthetic)
        (weights.grad,) = torch.autograd.grad(loss * len(rows) / size, weights)
        optimiser.param_groups[0]["lr"] = rate * part
        optimiser.step()
        losses.append(loss.item())
    return weights.detach(), sum(losses[-per_epoch:]) / per_epoch


def _blend(ranker: PersonalRanker, held_out: Examples | None, expected: Tensor) -> tuple[float, Tensor]:
    """The blend that best explains the held-out check-ins, by Newton's method, and its error."""
    if held_out is None:
        return 0.0, expected
    guess = prior_logits(held_out)
    opinions = ranker.opinions(held_out, guess)
    visited = opinions[torch.arange(len(held_out)), held_out.label].sum(0)
    precision = BLEND_DEVIATION**-2

    def error(blend: Tensor) -> float:
        doubt = precision * (blend - expected).square().sum() / 2
        return float(surprise(guess + opinions @ blend, held_out.label).sum() + doubt)

    # From a spoilt shared scorer's saturated logits, Newton's method would find no way out.
    blend = min(expected, torch.tensor([0.0, 1.0, 0.0, 0.0]), key=error)
    for _ in range(5):
        weighted = (guess + opinions @ blend).softmax(-1)[..., None] * opinions
        means = weighted.sum(1)
        gradient = means.sum(0) - visited + precision * (blend - expected)
        curvature = (
            weighted.flatten(0, 1).T @ opinions.flatten(0, 1)
            - means.T @ means
            + precision * torch.eye(len(blend))
        )
        move = torch.linalg.solve(curvature, gradient)
        blend = min(((blend - part * move).clamp(min=0) for part in (0, 0.25, 1)), key=error)
    return error(blend), blend
