"""The patent application's procedure, step for step, and federated averaging as its baseline."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fedkg.task.baselines import Weights, federated_averaging, weighted_average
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
    metrics: Sequence[Mapping[str, float]]


def fedavg(tables: Sequence[CheckIns], catalog: Catalog, rounds: int, seed: int) -> Outcome:
    """Every round, each silo trains the shared model on its own check-ins. All end with the last average."""
    rng, shared = np.random.default_rng(seed), SasRec(len(catalog), seed)
    real = [Sequences([table], catalog) for table in tables]
    metrics: list[dict[str, float]] = [{} for _ in tables]

    def train(weights: Weights, silo: int, _round: int) -> Weights:
        model = copy.deepcopy(shared)
        model.load_state_dict(weights)
        metrics[silo]["loss"] = train_epochs(model, real[silo], rng, rate=RATE, epochs=EPOCHS)
        return model.state_dict()

    sizes = [len(table) for table in tables]
    shared.load_state_dict(federated_averaging(shared.state_dict(), range(len(tables)), sizes, rounds, train))
    return Outcome(shared=shared, personal=[shared] * len(tables), metrics=metrics)


def published(tables: Sequence[CheckIns], catalog: Catalog, rounds: int, seed: int) -> Outcome:
    rng, sizes = np.random.default_rng(seed), [len(table) for table in tables]

    def synthetic(generator: Mapping[str, Tensor], users: float) -> CheckIns:
        return sample(generator, catalog, round(users), int(rng.integers(2**31)), _SYNTHETIC_LENGTH)

    # Each silo trains an ST-GAN, and the server averages the generators.
    generators = [generator_state(local_stgan.tune(table, catalog, None, seed)) for table in tables]
    averaged = weighted_average(generators, sizes)
    mixed = [
        Sequences([table, synthetic(generator, _LOCAL_SYNTHETIC_SHARE * len(table.users))], catalog)
        for table, generator in zip(tables, generators, strict=True)
    ]
    shared = SasRec(len(catalog), seed)
    personal = [copy.deepcopy(shared) for _ in tables]
    metrics: list[dict[str, float]] = [{} for _ in tables]

    def distil(student: SasRec, teacher: SasRec, sequences: Sequences, rate: float, epochs: int) -> float:
        return train_epochs(
            student, sequences, rng, rate=rate, epochs=epochs, teacher=teacher, distillation=_DISTILLATION
        )

    for _ in range(rounds):
        global_data = Sequences([synthetic(averaged, _GLOBAL_SYNTHETIC_USERS)], catalog)
        uploads = []
        for model, sequences, losses in zip(personal, mixed, metrics, strict=True):
            losses["loss"] = train_epochs(model, sequences, rng, rate=RATE, epochs=EPOCHS)
            uploads.append(copy.deepcopy(model))
            losses["gkd_loss"] = distil(uploads[-1], shared, global_data, _SERVER_RATE, 1)
        shared.load_state_dict(weighted_average([model.state_dict() for model in uploads], sizes))
        for silo, (sequences, losses) in enumerate(zip(mixed, metrics, strict=True)):
            # PKD's result is both the silo's personal model and where its next round starts.
            previous, personal[silo] = personal[silo], copy.deepcopy(shared)
            losses["pkd_loss"] = distil(personal[silo], previous, sequences, RATE, EPOCHS)
    return Outcome(shared=shared, personal=personal, generator=averaged, metrics=metrics)
