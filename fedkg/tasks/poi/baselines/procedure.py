"""The patent application's procedure, step for step, and federated averaging as its baseline."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedkg.tasks.poi.baselines.sasrec import SasRec
from fedkg.tasks.poi.baselines.training import Sequences, train_epochs
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.data.check_ins import CheckIns
from fedkg.tasks.poi.personal import local_stgan
from fedkg.tasks.poi.personal.synthesis import generator_state, sample

EPOCHS = 2
RATE = 0.1
_SERVER_RATE = 0.01
_DISTILLATION = 0.1
"""The patent's mu and lambda: the KL term's weight in PKD and in GKD."""
_GLOBAL_SYNTHETIC_USERS = 64
_LOCAL_SYNTHETIC_SHARE = 0.1
"""Synthetic users for each real one."""
_SYNTHETIC_LENGTH = 51


@dataclass(frozen=True, kw_only=True)
class Outcome:
    shared: SasRec
    personal: Sequence[SasRec]
    generator: dict[str, Tensor] = field(default_factory=dict)
    readings: Sequence[Mapping[str, float]]


def average(states: Sequence[Mapping[str, Tensor]], tables: Sequence[CheckIns]) -> dict[str, Tensor]:
    """Weighted by the silos' numbers of check-ins."""
    counts = torch.tensor([len(table) for table in tables])
    shares = counts / counts.sum().clamp(min=1)
    return {name: torch.stack([state[name] for state in states], -1) @ shares for name in states[0]}


def fedavg(tables: Sequence[CheckIns], catalog: Catalog, rounds: int, seed: int) -> Outcome:
    """Every round, each silo trains the shared model on its own check-ins. All end with the last average."""
    rng = np.random.default_rng(seed)
    real = [Sequences([table], catalog) for table in tables]
    shared = SasRec(len(catalog), seed)
    for _ in range(rounds):
        uploads = [copy.deepcopy(shared) for _ in tables]
        losses = [
            train_epochs(model, sequences, rng, rate=RATE, epochs=EPOCHS)
            for model, sequences in zip(uploads, real, strict=True)
        ]
        shared.load_state_dict(average([model.state_dict() for model in uploads], tables))
    return Outcome(shared=shared, personal=[shared] * len(tables), readings=[{"loss": x} for x in losses])


def published(tables: Sequence[CheckIns], catalog: Catalog, rounds: int, seed: int) -> Outcome:
    rng = np.random.default_rng(seed)

    def synthetic(generator: Mapping[str, Tensor], users: float) -> CheckIns:
        return sample(generator, catalog, round(users), int(rng.integers(2**31)), _SYNTHETIC_LENGTH)

    # Each silo trains an ST-GAN, and the server averages the generators.
    generators = [generator_state(local_stgan.tune(table, catalog, None, seed)) for table in tables]
    averaged = average(generators, tables)
    mixed = [
        Sequences([table, synthetic(generator, _LOCAL_SYNTHETIC_SHARE * len(table.users))], catalog)
        for table, generator in zip(tables, generators, strict=True)
    ]
    shared = SasRec(len(catalog), seed)
    personal = [copy.deepcopy(shared) for _ in tables]
    readings: list[dict[str, float]] = [{} for _ in tables]

    def distil(student: SasRec, teacher: SasRec, sequences: Sequences, rate: float, epochs: int) -> float:
        return train_epochs(
            student, sequences, rng, rate=rate, epochs=epochs, teacher=teacher, distillation=_DISTILLATION
        )

    for _ in range(rounds):
        everywhere = Sequences([synthetic(averaged, _GLOBAL_SYNTHETIC_USERS)], catalog)
        uploads = []
        for model, sequences, reading in zip(personal, mixed, readings, strict=True):
            reading["loss"] = train_epochs(model, sequences, rng, rate=RATE, epochs=EPOCHS)
            uploads.append(copy.deepcopy(model))
            reading["gkd_loss"] = distil(uploads[-1], shared, everywhere, _SERVER_RATE, 1)
        shared.load_state_dict(average([model.state_dict() for model in uploads], tables))
        for silo, (sequences, reading) in enumerate(zip(mixed, readings, strict=True)):
            # PKD's result is both the silo's personal model and where its next round starts.
            previous, personal[silo] = personal[silo], copy.deepcopy(shared)
            reading["pkd_loss"] = distil(personal[silo], previous, sequences, RATE, EPOCHS)
    return Outcome(shared=shared, personal=personal, generator=averaged, readings=readings)
