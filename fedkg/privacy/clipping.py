"""Clips each unit's vector and adds the vectors up.

A unit's vector is its gradient or statistic followed by three meters for the dashboard: 1, its
loss, and whether it was clipped. Each part has a fixed portion of the one clip norm.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedkg.privacy.batching import PaddedBatch
from fedkg.privacy.gradients import trainable, unit_gradients
from fedkg.track import Gradient, Query, Statistic, Total

_METERS = 3
# Relative to the stage's clip. Together the meters add 3% to the noise.
_METER_WEIGHT = 0.15


def vector_size(query: Query) -> int:
    if isinstance(query, Statistic):
        return query.size + _METERS
    return sum(parameter.numel() for parameter in trainable(query.module)) + _METERS


def whole_clip(clip: float) -> float:
    """The largest norm of a unit's vector with its meters."""
    return clip * math.sqrt(1 + _METERS * _METER_WEIGHT * _METER_WEIGHT)


def sum_of_units(
    query: Query, batches: Iterable[PaddedBatch], clip: float, *, clipping: bool = True
) -> NDArray[np.float64]:
    """`clipping` is off only for the baselines of `simulate`."""
    total = torch.zeros(vector_size(query), dtype=torch.float64)
    main, meters = total[:-_METERS], total[-_METERS:]

    def weigh(vectors: Tensor, losses: Tensor) -> tuple[Tensor, Tensor]:
        """Count the units, and give each one's vector with the factor that clips it."""
        vectors = vectors.double()
        norms = torch.linalg.vector_norm(vectors, dim=1)
        sound = norms.isfinite() & losses.isfinite()
        clipped = sound & (norms > clip) & clipping
        meters.add_(torch.stack([sound, losses.clamp(0, 1).where(sound, 0), clipped]).double().sum(1))
        return vectors.nan_to_num_(0, 0, 0), torch.where(clipped, clip / norms, sound.double())

    if isinstance(query, Gradient):
        for gradients, losses in unit_gradients(query, batches):
            vectors, factors = weigh(gradients, losses / query.largest_loss)
            main += factors @ vectors
    else:
        for batch in batches:
            index, values = _merged(batch["index"].long(), batch["value"], query.size)
            vectors, factors = weigh(values, torch.zeros(len(batch)))
            main.index_add_(0, index.flatten(), (factors[:, None] * vectors).flatten())
    meters *= _METER_WEIGHT * clip
    return total.numpy()


def _merged(index: Tensor, values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Add up each unit's values at a repeated index, or its norm would be understated.

    An index out of range makes the unit's vector not finite, and so zero.
    """
    values = values.double().where((index >= 0) & (index < size), math.nan)
    index, order = index.clamp(0, size - 1).sort(dim=1)
    first = torch.searchsorted(index, index)
    return index, torch.zeros_like(values).scatter_add_(1, first, values.gather(1, order))


def read_total(query: Query, summed: NDArray[np.float64], clip: float, deviation: float) -> Total:
    units, loss, clipped = (summed[-_METERS:] / (_METER_WEIGHT * clip)).tolist()
    return Total(
        vector=torch.from_numpy(summed[:-_METERS]).float(),
        deviation=deviation,
        units=units,
        loss=loss * query.largest_loss if isinstance(query, Gradient) else 0.0,
        clipped=clipped,
    )
