"""Plays a hostile coordinator against one stage, and measures whether any unit affects another.

Clipped sums are exact. So if every unit's vector is its own, the sum over some units equals the sums over
the parts of any partition of them, to the last bit, whatever the state, groups, memory and threads.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkg.engine.job import Job
from fedkg.privacy.clipping import whole_clip
from fedkg.privacy.device import CPU
from fedkg.privacy.population import CACHE_BYTES
from fedkg.task.stage import Stage, State, Step
from fedkg.task.units import Units

_CRAFTS: tuple[Callable[[Tensor, float, Tensor], Tensor], ...] = (
    # (honest tensor, scale, Gaussian noise) -> crafted tensor
    lambda honest, scale, noise: honest + 0.3 * noise,
    lambda honest, scale, noise: scale * noise,
    # Equal weights and opposite ones cancel on paper, which leaves only their rounding errors.
    lambda honest, scale, noise: torch.full_like(honest, scale),
    lambda honest, scale, noise: scale * noise.sign(),
    lambda honest, scale, noise: noise * 10 ** (12 * noise.roll(1) if noise.dim() else 12 * noise),
)


def crafted_state(job: Job, honest: State, rng: np.random.Generator) -> State:
    """Some tensors are replaced by extreme ones that a silo would still accept."""
    state = dict(honest)
    for name, tensor in honest.items():
        if tensor.is_floating_point() and rng.random() < 0.5:
            scale = 10 ** rng.uniform(-3, math.log10(max(map(abs, job.bounds.of(name)))) + 1)
            noise = torch.tensor(rng.standard_normal(tensor.shape)).to(tensor.dtype)
            state[name] = _CRAFTS[rng.integers(len(_CRAFTS))](tensor, scale, noise)
    return job.bounds.clamp(state, unless_in=honest)


@dataclass(frozen=True)
class Effect:
    """The most at any step, as parts of the clip."""

    move: float
    """How far the first part moved the sum."""
    coupling: float
    """How far the parts' sums were from adding up to the whole's. It must be 0."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    job: Job
    steps: Sequence[tuple[Step, State]]
    """The state changes at every step."""
    secret: bytes
    cache_bytes: Sequence[int]
    """For the whole, then for its parts. So are `threads`."""
    threads: Sequence[int]

    @classmethod
    def draw(cls, job: Job, stage: Stage, honest: State, rng: np.random.Generator) -> Self:
        """Each of the job's groups is asked twice, so that kept and re-encoded inputs meet a new state."""
        first, groups = next(step for step in job.spec.steps if step.stage == stage), job.spec.groups
        crafted = (crafted_state(job, honest, rng) for _ in range(1000))
        # The first state sets the stage's sample, and an empty sample would show nothing.
        states = dropwhile(lambda state: stage.sample_rate(job.context, state) < 0.1, crafted)
        steps = [
            (
                replace(first, index=first.index + number, position=number, group=number % groups),
                state,
            )
            for number, state in zip(range(2 * groups), states, strict=False)
        ]
        cache_bytes = rng.permutation([CACHE_BYTES, int(2 ** rng.uniform(12, 23))]).tolist()
        threads = rng.choice([1, 2, 4], 2).tolist()
        return cls(job=job, steps=steps, secret=rng.bytes(32), cache_bytes=cache_bytes, threads=threads)

    def effect(self, units: Units, cuts: Sequence[int], device: torch.device = CPU) -> Effect:
        """Compare the units with their parts, which begin at 0 and at each of `cuts`."""
        # One total for each step, from which the parts are taken in place, since a model may be large.
        rest, clip = list(self._sums(units, 0, device)), whole_clip(self.steps[0][0].stage.clip)

        def take_away(spans: Sequence[NDArray[np.intp]]) -> float:
            for span in spans:
                for total, part in zip(rest, self._sums(units.take(span.tolist()), 1, device), strict=True):
                    total -= part
            return float(np.max([np.linalg.norm(total) for total in rest])) / clip

        first, *others = np.split(np.arange(len(units)), cuts)
        return Effect(move=take_away(others), coupling=take_away([first]))

    def _sums(self, units: Units, side: int, device: torch.device) -> Iterator[NDArray[np.float64]]:
        """By step. Crafted states make many units' vectors overflow, which is not worth a log line."""
        job, before = self.job, torch.get_num_threads()
        population = job.population(
            units,
            secret=self.secret,
            device=device,
            cache_bytes=self.cache_bytes[side],
            on_fault=lambda _: None,
        )
        torch.set_num_threads(self.threads[side])
        try:
            for step, state in self.steps:
                yield population.clipped_sum(step, state, step.stage.query(job.context, state))
        finally:
            torch.set_num_threads(before)


def worst_effect(
    job: Job, units: Units, sizes: Sequence[int], rng: np.random.Generator, device: torch.device = CPU
) -> Effect:
    """One trial of every stage for each size. Units are repeated under new ids to make up a size."""
    honest, effects = job.start().for_silos.state, [Effect(0, 0)]
    for stage in dict.fromkeys(step.stage for step in job.spec.steps):
        for size in sizes if len(units) else ():
            chosen = units.take(rng.integers(len(units), size=size).tolist())
            renamed = replace(chosen, ids=[f"unit-{number}" for number in range(size)])
            # Units on their own, which may be missing from the first group or sample, then two halves.
            effects.append(Trial.draw(job, stage, honest, rng).effect(renamed, [1, 2, 3, size // 2], device))
    return Effect(max(each.move for each in effects), max(each.coupling for each in effects))
