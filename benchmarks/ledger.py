"""Time and disk for admitting a silo's users to a job, over many jobs with turnover. The users are synthetic.

python benchmarks/ledger.py [USERS] [JOBS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fedkg.privacy.accounting import cost_of
from fedkg.task.units import UnitSpans
from fedkg_crypto.identity import IdentityKey
from fedkg_silo.home import Home
from fedkg_silo.id_space import IdSpace
from fedkg_silo.policy import Policy

SPACE, CAP = IdSpace("poi", "user", "userid"), cost_of(8, 1e-6)
# The part of the users who are replaced before each job.
TURNOVER = 0.01


def new_silo(folder):
    Home.create(folder, Policy(), IdentityKey.generate(), SimpleNamespace(write=Path.touch))
    home = Home(folder)
    home.journal.append("register", dataset="poi", task="poi", path="", options={})
    return home


def main(users=1_000_000, jobs=60):
    rng, numbers, known = np.random.default_rng(0), np.arange(users), users
    seconds, waits, sizes = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        home = new_silo(Path(scratch, "silo"))
        for number in range(jobs):
            spans = UnitSpans.undated([f"user-{each}" for each in numbers.tolist()])
            job, cost = number.to_bytes(32), CAP / 12.5
            home.ledger.reserve(job, number=number, space=SPACE, colluders=1, cost=cost)
            cpu, wall = time.process_time(), time.perf_counter()
            admitted = home.balances.admit(job, spans, spans.ids, cap=CAP)
            seconds.append(time.process_time() - cpu)
            waits.append(time.perf_counter() - wall)
            # Before the next write, while the write-ahead log still holds a second copy.
            largest = disk(home)
            home.ledger.draw(job, SimpleNamespace(step=0, group=0, cost=cost, members=3), memoryview(b""))
            home.ledger.close(job)
            sizes.append((largest / known, disk(home) / known))
            if number in (0, jobs - 1):
                print(
                    f"job {number + 1}: {sum(admitted.values()):,} of {users:,} admitted, {known:,} known; "
                    f"{seconds[-1]:.1f} s of CPU; {sizes[-1][1]:.0f} bytes for each known user"
                )
            leaving = rng.choice(users, int(users * TURNOVER), replace=False)
            numbers[leaving] = known + np.arange(len(leaving))
            known += len(leaving)
    print(f"CPU: median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s")
    print(f"elapsed: median {statistics.median(waits):.1f} s")
    print(f"disk while admitting: at most {max(size for size, _ in sizes):.0f} bytes for each known user")


def disk(home):
    return sum(path.stat().st_size for path in home.folder.glob("ledger.sqlite*"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
