"""CPU time of one step of the secure sum, in the code that the services run, beside its floor and Flower."""

import argparse
import json
import subprocess
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from fedkg.privacy.params import choose_params
from fedkg.transport.options import PIECE_BYTES
from fedkg.transport.pieces import data_of, piece_of
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.identity import IdentityKey
from fedkg_crypto.masks import Masks, key_stream
from fedkg_crypto.noise import rounded_gaussian
from fedkg_crypto.secure_sum import RunningSum, to_words


def cpu_s(work: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return median(times)


def bare_masks(count: int, size: int, bits: int) -> None:
    """The floor: AES-256-CTR through a reused 256 KiB buffer, added to the words."""
    words, zeros, buffer = np.zeros(size, f"u{bits // 8}"), bytes(1 << 18), np.empty((1 << 18) + 16, np.uint8)
    mask = buffer[: 1 << 18].view(words.dtype)
    for _ in range(count):
        stream = key_stream(bytes(32))
        for start in range(0, size, len(mask)):
            block = words[start : start + len(mask)]
            stream.update_into(memoryview(zeros)[: block.nbytes], buffer.data)
            block += mask[: len(block)]


def measure(silos: int, params: int, max_units: int) -> dict[str, float]:
    roles = {"members": silos, "colluders": max(1, silos // 3)}
    params = choose_params(step=0, group=0, size=params, clip=1.0, cost=0.007, max_units=max_units, **roles)
    keys = [IdentityKey.generate() for _ in range(silos)]
    handshakes = [Handshake(key, b"job", [key.identity for key in keys]) for key in keys]
    offers = [handshake.offer for handshake in handshakes]
    cohort = [handshake.complete(offers) for handshake in handshakes]
    vector, no_noise = np.random.default_rng(0).normal(size=params), np.zeros(params, np.int64)

    def release(masks: Masks) -> memoryview:
        words = to_words(vector, grid=params.grid, bits=params.bits, noise=lambda count: no_noise[:count])
        masks.apply(words, params.request(bytes(32)))
        return words.data.cast("B")

    releases = [release(masks) for masks in cohort]
    offsets = range(0, len(releases[0]), PIECE_BYTES)

    def add_up() -> np.ndarray:
        running = RunningSum(params, bits=params.bits)
        for words in releases:
            for offset in offsets:
                running.add(words[offset : offset + PIECE_BYTES], offset)
        return running.total(grid=params.grid)

    tracemalloc.start()
    total = add_up()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.abs(total - silos * vector).max() <= silos * params.grid
    pieces = [piece_of(releases[0], offset) for offset in offsets]
    noise = partial(rounded_gaussian, deviation=params.share_deviation)
    encoding = partial(to_words, vector, grid=params.grid, bits=params.bits)
    return {
        "silo_cpu_s": cpu_s(lambda: release(cohort[0])),
        "coordinator_cpu_s": cpu_s(add_up),
        "bytes_per_param": len(releases[0]) / params,
        "aes_floor_cpu_s": cpu_s(lambda: bare_masks(silos - 1, params, params.bits)),
        "noise_cpu_s": cpu_s(lambda: encoding(noise=noise), 3)
        - cpu_s(lambda: encoding(noise=lambda n: no_noise[:n])),
        "digests_cpu_s_per_release": cpu_s(lambda: [data_of(piece, offset=piece.offset) for piece in pieces]),
        "key_agreement_cpu_s_per_cohort": cpu_s(lambda: handshakes[0].complete(offers)),
        "coordinator_peak_bytes": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--silos", type=int, default=10)
    parser.add_argument("--params", type=int, default=10_000_000)
    parser.add_argument("--max-units", type=int, default=5_000)
    parser.add_argument("--flower", metavar="PYTHON", help="an interpreter that has flwr 1.42")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    figures = measure(given.silos, given.params, given.max_units)
    if given.flower:
        script = Path(__file__).with_name("flower_secure_sum.py")
        printed = subprocess.check_output([given.flower, script, str(given.silos), str(given.params)])
        figures |= {f"flower_{name}": value for name, value in json.loads(printed).items()}
    print(
        json.dumps(figures)
        if given.json
        else "\n".join(f"{name:32}{value:.4g}" for name, value in figures.items())
    )


if __name__ == "__main__":
    main()
