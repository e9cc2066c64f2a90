"""CPU time of a silo's whole release and of the coordinator's whole sum, beside Flower's SecAgg+ with noise.

It runs the services' code at default settings, from the clipped sum to the messages and from those to the
total. Neither side's figures include gRPC or TLS.
"""

import argparse
import json
import subprocess
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from timing import side_by_side

from fedkg.engine.spec import JobSpec
from fedkg.privacy.params import choose_params
from fedkg.privacy.release import make_release
from fedkg.transport.options import PIECE_BYTES
from fedkg.transport.pieces import data_of, piece_of
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.hashing import sha256
from fedkg_crypto.identity import IdentityKey
from fedkg_crypto.secure_sum import RunningSum


def measure(silos: int, size: int, max_units: int) -> dict[str, float]:
    roles = {"members": silos, "colluders": max(1, silos // 3)}
    params = choose_params(step=0, group=0, size=size, clip=1.0, cost=0.007, max_units=max_units, **roles)
    keys = [IdentityKey.generate() for _ in range(silos)]
    handshakes = [Handshake(key, b"job", [key.identity for key in keys]) for key in keys]
    offers = [handshake.offer for handshake in handshakes]
    cohort = [handshake.complete(offers) for handshake in handshakes]
    vector = np.random.default_rng(0).normal(size=size)
    request = SimpleNamespace(
        params=params, step=0, query=0, model=SimpleNamespace(state={}, digest=bytes(32))
    )
    release = partial(make_release, request, SimpleNamespace(clipped_sum=lambda *_: vector))

    def pieces(words):
        return (piece_of(words, offset) for offset in range(0, len(words), PIECE_BYTES))

    def whole_release() -> None:
        words = release(cohort[0])
        sha256(words)  # For the ledger.
        for _ in pieces(words):
            pass

    received = [piece for masks in cohort for piece in pieces(release(masks))]

    def whole_sum() -> np.ndarray:
        running = RunningSum(size, bits=params.bits)
        for piece in received:
            running.add(data_of(piece, offset=piece.offset, whole_length=running.release_bytes), piece.offset)
        return running.total(grid=params.grid)

    tracemalloc.start()
    total = whole_sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert abs(np.std(total - silos * vector) / params.total_deviation - 1) < 5 / size**0.5
    words = np.frombuffer(release(cohort[0]), f"<u{params.bits // 8}")
    timed = {
        "whole_release_cpu_s": whole_release,
        "whole_sum_cpu_s": whole_sum,
        "masks_cpu_s": lambda: cohort[0].apply(words, b""),
        "ledger_digest_cpu_s": lambda: sha256(words.data.cast("B")),
        "key_agreement_cpu_s_per_cohort": lambda: handshakes[0].complete(offers),
    }
    figures = dict(zip(timed, side_by_side(*timed.values(), repeats=5), strict=True))
    return figures | {"bytes_per_param": words.nbytes / size, "coordinator_peak_bytes": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--silos", type=int, default=10)
    parser.add_argument("--params", type=int, default=10_000_000)
    parser.add_argument("--max-units", type=int, default=JobSpec.model_fields["max_units"].default)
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
        else "\n".join(f"{name:36}{value:.4g}" for name, value in figures.items())
    )


if __name__ == "__main__":
    main()
