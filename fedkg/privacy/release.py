"""The release, from a silo's units to the bytes that leave it. It does no I/O.

one vector per unit -> clip each -> sum -> integers -> + noise share -> + masks
"""

from functools import partial

from fedkg.engine.job import StepRequest
from fedkg.errors import RefusedError
from fedkg.privacy.population import Summing
from fedkg_crypto.masks import Masks
from fedkg_crypto.noise import rounded_gaussian
from fedkg_crypto.secure_sum import to_words


def make_release(request: StepRequest, population: Summing, masks: Masks) -> memoryview:
    params = request.params
    if params.members != masks.cohort_size:
        raise RefusedError("the noise share was worked out for another cohort than the masks")
    clipped = population.clipped_sum(request.step, request.model.state, request.query)
    noise_share = partial(rounded_gaussian, deviation=params.share_deviation)
    words = to_words(clipped, grid=params.grid, bits=params.bits, noise=noise_share)
    masks.apply(words, params.request(request.model.digest))
    return words.data.cast("B")
