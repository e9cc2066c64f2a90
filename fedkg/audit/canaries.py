"""Plants canary units in one silo, and has the coordinator and a colluding silo guess which are there.

Each canary has a coordinate of its own and is far longer than the clip, so one job holds many independent
trials of the worst case. Its gradient changes sign at every step, so that repeated noise cancels.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri
from torch import nn

from fedkg.engine.job import Job, StepRequest
from fedkg.engine.plan import Step
from fedkg.engine.snapshot import Snapshot
from fedkg.privacy.release import make_release
from fedkg.simulation import form_cohort
from fedkg.task.stage import Gradient, Inputs, Query, State, Statistic, Total
from fedkg.task.units import Unit, Units

MEMBERS = 4
CANARIES = 1_000
_OVERSIZE = 10
_DOUBT = 0.05

Values: TypeAlias = NDArray[np.float64]
Guesses: TypeAlias = Mapping[str, NDArray[np.bool_]]
"""By attack, [2, canaries]: whether each was planted, and whether the attack says so."""


class _CanaryTrack:
    """Asks for a statistic or a gradient wherever the real track does."""

    def __init__(self, job: Job) -> None:
        firsts = job.first_requests(job.start(), MEMBERS)
        self._statistics = {first.step.stage for first in firsts if isinstance(first.query, Statistic)}

    def start(self, earlier: State | None = None) -> State:
        return {}

    def encode(self, step: Step, state: State, unit: Unit, rng: np.random.Generator) -> Inputs:
        index, length = int(unit.id), _OVERSIZE * step.stage.clip
        if step.stage in self._statistics:
            return {"index": np.array([index]), "value": np.array([length])}
        return {"vector": length * np.eye(1, CANARIES, index, np.float32)[0]}

    def query(self, step: Step, state: State) -> Query:
        if step.stage in self._statistics:
            return Statistic(CANARIES)
        sign, layer = self.sign(step), nn.Linear(CANARIES, 1, bias=False)
        return Gradient(layer, lambda module, batch: sign * module(batch["vector"])[:, 0], largest_loss=1.0)

    def apply_update(self, step: Step, state: State, total: Total | None) -> State:
        return state

    def sign(self, step: Step) -> int:
        return 1 if step.stage in self._statistics or step.in_stage % 2 == 0 else -1


def attack(real: Job) -> Guesses:
    """One whole job with the real plan and params, in which each canary is planted on a coin's toss."""
    job, track = copy.copy(real), _CanaryTrack(real)
    job.track = track
    requests = [job.request(step, Snapshot(), MEMBERS) for step in job.spec.steps]
    planted = np.random.default_rng().random(CANARIES) < 0.5
    honest, colluder, alone = np.stack(list(_observe(job, requests, planted)), axis=1)
    replayed, _, _ = np.stack(list(_observe(job, requests, np.zeros(CANARIES, bool))), axis=1)

    signal = np.array([track.sign(r.step) * r.step.stage.clip / r.params.grid for r in requests])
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
    populations = [job.population(Units(ids, lambda number: {}), group_key=b"") for ids in holdings]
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
