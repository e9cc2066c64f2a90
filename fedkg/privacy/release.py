"""The release, from a silo's units to the bytes that leave it. It does no I/O.

one vector per unit -> clip each -> sum -> integers -> + noise share -> + masks
"""

from functools import partial

from fedkg.job import Job
from fedkg.plan import Step
from fedkg.privacy.clipping import sum_of_units
from fedkg.privacy.population import Population
from fedkg.snapshot import Snapshot
from fedkg_crypto.masks import Masks
from fedkg_crypto.noise import rounded_gaussian
from fedkg_crypto.secure_sum import to_words


def make_release(
    job: Job, step: Step, snapshot: Snapshot, population: Population, masks: Masks
) -> memoryview:
    query = job.track.query(step, snapshot.state)
    terms = job.terms(step, query, masks.cohort_size)
    clipped = sum_of_units(query, population.batches(step, snapshot.state), step.stage.clip)
    noise_share = partial(rounded_gaussian, deviation=terms.share_deviation)
    words = to_words(clipped, grid=terms.grid, bits=terms.bits, noise=noise_share)
    masks.apply(words, terms.request(snapshot.digest))
    return words.data.cast("B")
