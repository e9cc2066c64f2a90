"""Clips each unit's vector and adds the vectors up.

A unit's vector is its gradient or statistic followed by three meters for the dashboard: 1, its
loss, and whether it was clipped. Each part has a fixed portion of the one clip norm.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedkg.privacy.batching import Encoded, UnitBatch
from fedkg.privacy.gradients import trainable, unit_gradients
from fedkg.task.stage import Gradient, Inputs, Query, Statistic, Total

_METERS = 3
# Relative to the stage's clip. Together the meters add 3% to the noise.
_METER_WEIGHT = 0.15
_STATISTICS_AT_ONCE = 1024


def vector_size(query: Query) -> int:
    if isinstance(query, Statistic):
        return query.size + _METERS
    return sum(parameter.numel() for parameter in trainable(query.module)) + _METERS


def whole_clip(clip: float) -> float:
    """The largest norm of a unit's vector with its meters."""
    return clip * math.sqrt(1 + _METERS * _METER_WEIGHT * _METER_WEIGHT)


def sum_gradients(
    query: Gradient, batches: Iterable[UnitBatch], clip: float, *, clipping: bool = True
) -> NDArray[np.float64]:
    total = np.zeros(vector_size(query))
    for gradients, losses in unit_gradients(query, batches):
        vectors = gradients.double()
        norms = torch.linalg.vector_norm(vectors, dim=1).numpy(force=True)
        factors, meters = _weigh(norms, losses.numpy(force=True) / query.largest_loss, clip, clipping)
        if not factors.all():
            vectors.nan_to_num_(0, 0, 0)
        total[:-_METERS] += (torch.from_numpy(factors).to(vectors.device) @ vectors).numpy(force=True)
        total[-_METERS:] += meters
    return total


def sum_statistics(
    query: Statistic, units: Iterator[Encoded], clip: float, *, clipping: bool = True
) -> NDArray[np.float64]:
    total = np.zeros(vector_size(query))
    while some := [unit.inputs for unit in islice(units, _STATISTICS_AT_ONCE)]:
        owner, index, values = _merged(some, query.size)
        norms = np.sqrt(np.bincount(owner, np.square(values), len(some)))
        factors, meters = _weigh(norms, np.zeros(len(some)), clip, clipping)
        np.add.at(total, index, factors[owner] * np.nan_to_num(values))
        total[-_METERS:] += meters
    return total


def _weigh(
    norms: NDArray[np.float64], losses: NDArray[np.floating], clip: float, clipping: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The factor that clips each unit's vector, or 0 if that is not finite, and the sum of their meters."""
    sound = np.isfinite(norms) & np.isfinite(losses)
    clipped = sound & (norms > clip) & clipping
    meters = np.array([sound.sum(), losses[sound].clip(0, 1).sum(dtype=float), clipped.sum()])
    return np.divide(clip, norms, out=sound.astype(float), where=clipped), meters * (_METER_WEIGHT * clip)


def _merged(units: Sequence[Inputs], size: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.float64]]:
    """(unit, index, value), with each unit's values at one index added up, or its norm would be understated.

    An index out of range makes the unit's vector not finite, and so zero.
    """
    index = np.concatenate([unit["index"] for unit in units], dtype=np.int64)
    values = np.concatenate([unit["value"] for unit in units], dtype=np.float64)
    values[(index < 0) | (index >= size)] = math.nan
    owner = np.repeat(np.arange(len(units)), [len(unit["index"]) for unit in units])
    cells, cell = np.unique(owner * size + index.clip(0, size - 1), return_inverse=True)
    return cells // size, cells % size, np.bincount(cell, values).astype(np.float64)


def read_total(query: Query, summed: NDArray[np.float64], clip: float, deviation: float) -> Total:
    units, loss, clipped = (summed[-_METERS:] / (_METER_WEIGHT * clip)).tolist()
    return Total(
        vector=torch.from_numpy(summed[:-_METERS]).float(),
        deviation=deviation,
        units=units,
        loss=loss * query.largest_loss if isinstance(query, Gradient) else 0.0,
        clipped=clipped,
    )
