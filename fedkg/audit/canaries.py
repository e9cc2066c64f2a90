"""Plants canary units in one silo, and has the coordinator and a colluding silo guess which are there.

Each canary has a coordinate of its own and is far longer than the clip, so one job holds many independent
trials of the worst case. Its gradient changes sign at every step, so that repeated noise cancels.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri
from torch import nn

from fedkg.engine.job import Job, StepRequest
from fedkg.engine.snapshot import Snapshot
from fedkg.privacy.release import make_release
from fedkg.simulation import form_cohort
from fedkg.task.context import Context
from fedkg.task.stage import Gradient, Inputs, Stage, State, Statistic, Step, Total
from fedkg.task.units import Unit, Units

MEMBERS = 4
CANARIES = 1_000
_OVERSIZE = 10
_DOUBT = 0.05

Values: TypeAlias = NDArray[np.float64]
Guesses: TypeAlias = Mapping[str, NDArray[np.bool_]]
"""By attack, [2, canaries]: whether each was planted, and whether the attack says so."""


class _Canaries(Stage[float]):
    """Stands in for a real stage, with its plan. The state holds only the gradient's sign."""

    def prepare(self, context: Context, state: State) -> float:
        return _OVERSIZE * self.clip

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        return state


class _CanaryStatistic(_Canaries):
    @staticmethod
    def encode(length: float, unit: Unit, rng: np.random.Generator) -> Inputs:
        return {"index": np.array([int(unit.id)]), "value": np.array([length])}

    def query(self, context: Context, state: State) -> Statistic:
        return Statistic(CANARIES)


class _CanaryGradient(_Canaries):
    @staticmethod
    def encode(length: float, unit: Unit, rng: np.random.Generator) -> Inputs:
        return {"vector": length * np.eye(1, CANARIES, int(unit.id), np.float32)[0]}

    def query(self, context: Context, state: State) -> Gradient:
        sign, layer = float(state["sign"]), nn.Linear(CANARIES, 1, bias=False)
        return Gradient(
            layer, lambda module, batch: sign * module(batch["vector"])[:, 0], max_loss=1.0, hooks=True
        )


def _requests(job: Job) -> Iterator[StepRequest]:
    """A statistic or a gradient, wherever the real job asks for one."""
    firsts = job.first_requests(job.start(), MEMBERS)
    statistics = {first.step.stage for first in firsts if isinstance(first.query, Statistic)}
    for step in job.spec.steps:
        kind = _CanaryStatistic if step.stage in statistics else _CanaryGradient
        sign = torch.tensor(-1.0 if kind is _CanaryGradient and step.in_stage % 2 else 1.0)
        stage = kind(**{field.name: getattr(step.stage, field.name) for field in fields(Stage)})
        yield job.request(replace(step, stage=stage), Snapshot().followed_by({"sign": sign}), MEMBERS)


def attack(job: Job) -> Guesses:
    """One whole job with the real plan and noise, in which each canary is planted on a coin's toss."""
    requests = list(_requests(job))
    planted = np.random.default_rng().random(CANARIES) < 0.5
    honest, colluder, alone = np.stack(list(_observe(job, requests, planted)), axis=1)
    replayed, _, _ = np.stack(list(_observe(job, requests, np.zeros(CANARIES, bool))), axis=1)

    signal = np.array([float(r.model.state["sign"]) * r.step.stage.clip / r.params.grid for r in requests])
    matched = signal / np.square([request.params.share_deviation for request in requests])
    in_pairs = np.zeros(len(requests))
    for first in np.flatnonzero((signal[:-1] > 0) & (signal[1:] < 0)):
        in_pairs[first : first + 2] = matched[first : first + 2]
    attacks = {
        "the totals, less the colluder's noise": (honest, matched),
        "the difference between steps": (honest, in_pairs),
        "the difference between silos' noise": (honest - (MEMBERS - 1) * colluder, matched),
        "the difference between two jobs": (honest - replayed, matched),
        "one silo's release by itself": (alone, matched),
    }
    return {
        name: np.array([planted, weights @ seen > weights @ signal / 2])
        for name, (seen, weights) in attacks.items()
    }


def _observe(job: Job, requests: Sequence[StepRequest], planted: NDArray[np.bool_]) -> Iterator[Values]:
    """Each step's [3, canaries], in grid steps: the honest silos' sum, the colluder's noise, one release."""
    holdings = [[str(index) for index in np.flatnonzero(planted)], *[[]] * (MEMBERS - 1)]
    populations = [job.population(Units(ids, lambda number: {}), secret=b"") for ids in holdings]
    cohort = form_cohort(MEMBERS)
    for request in requests:
        params = request.params
        words = [
            np.frombuffer(make_release(request, population, masks), f"<u{params.bits // 8}")
            for population, masks in zip(populations, cohort, strict=True)
        ]
        colluders_masks = np.zeros_like(words[-1])
        cohort[-1].apply(colluders_masks, params.request(request.model.digest))
        views = np.array([sum(words[:-1], colluders_masks), words[-1] - colluders_masks, words[0]])
        yield views[:, :CANARIES].view(f"<i{params.bits // 8}").astype(np.float64)


def least_costs(runs: Sequence[Guesses]) -> dict[str, float]:
    """By attack, the least mu² at which Gaussian DP allows so few mistakes."""
    costs = {}
    for name in runs[0]:
        planted, guessed = np.hstack([run[name] for run in runs])
        doubt = _DOUBT / len(runs[0]) / 2
        mu = -sum(ndtri(_highest_rate(wrong, doubt)) for wrong in (guessed[~planted], ~guessed[planted]))
        costs[name] = math.pow(max(mu, 0), 2)
    return costs


def _highest_rate(wrong: NDArray[np.bool_], doubt: float) -> float:
    """Clopper and Pearson's upper limit."""
    mistakes = int(wrong.sum())
    return 1.0 if wrong.all() else float(betaincinv(mistakes + 1, len(wrong) - mistakes, 1 - doubt))
