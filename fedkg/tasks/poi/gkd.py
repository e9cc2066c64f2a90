"""Global knowledge distillation: the coordinator steadies each round's model on synthetic users."""

import numpy as np
import torch

from fedkg.tasks.poi.catalog import Catalog
from fedkg.tasks.poi.examples import Examples, of_unit
from fedkg.tasks.poi.scene import World
from fedkg.tasks.poi.scorer import Scorer, divergence, first_guess, surprise
from fedkg.tasks.poi.stgan.walk import sample_units
from fedkg.track import State

USERS = 150
TARGETS = 24
STEPS = 10
BATCH = 512
RATE = 0.1
TEMPERATURE = 2.0
KL_WEIGHT = 0.9


def synthetic_examples(state: State, catalog: Catalog, world: World, seed: int) -> Examples | None:
    rng = np.random.default_rng(seed)
    parts = [of_unit(unit.rows, world, TARGETS, rng) for unit in sample_units(state, catalog, USERS, seed)]
    found = [part for part in parts if part is not None]
    return Examples.join(found) if found else None


def distil(student: Scorer, teacher: Scorer, examples: Examples, seed: int) -> torch.Tensor:
    """Tune the student in place, and return its last loss."""
    draws = torch.Generator().manual_seed(seed)
    parameters = list(student.parameters())
    for _ in range(STEPS):
        batch = examples[torch.randint(len(examples), (BATCH,), generator=draws)]
        guess = first_guess(batch)
        with torch.no_grad():
            taught = guess + teacher(batch)
        logits = guess + student(batch)
        loss = surprise(logits, batch.label).lerp(divergence(taught, logits, TEMPERATURE), KL_WEIGHT).mean()
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= RATE * gradient
    return loss.detach()
