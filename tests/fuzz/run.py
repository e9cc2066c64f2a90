"""`python tests/fuzz/run.py TARGET FOLDER [SECONDS]` fuzzes one target for so many seconds of CPU.

A finding does not end the run. The shortest case of each kind goes to FOLDER/findings/.
"""

import importlib
import json
import logging
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1]))

import atheris

from fuzz.cases import Unusable
from fuzz.mutator import Mutator

PACKAGES = ["fedkg", "fedkg_crypto", "fedkg_coordinator", "fedkg_silo"]
HANG_S, RUNAWAY_KIB, MAX_MEMORY = 20, 500 << 10, 4 << 30


class Hang(BaseException):
    """Not an Exception, so that the product cannot turn it into a refusal."""


def _hang(*_):
    raise Hang


def _peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _kind(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if any(f"/{name}/" in frame.filename for name in PACKAGES)]
    frame = (ours or frames)[-1]
    return f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"


class Run:
    def __init__(self, target, findings, seconds):
        self.target, self.findings = target, findings
        self.counts, self.shortest = Counter(), {}
        self.end = time.process_time() + seconds

    def one(self, data):
        if time.process_time() > self.end:
            print(json.dumps(self.counts | {"findings": sorted(self.shortest)}, indent=1), flush=True)
            os._exit(bool(self.shortest))  # libFuzzer would take an exception for a crash.
        peak = _peak_kib()
        signal.setitimer(signal.ITIMER_PROF, HANG_S)
        try:
            self.target.check(json.loads(data or "{}"))
            assert _peak_kib() - peak < RUNAWAY_KIB, "runaway memory"
        except Unusable:
            self.counts["unusable"] += 1
            return
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            self._keep(_kind(error), data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        self.counts["executions"] += 1

    def _keep(self, kind, data):
        if len(data) < self.shortest.get(kind, sys.maxsize):
            self.shortest[kind] = len(data)
            (self.findings / f"{kind}.txt").write_text(
                f"{data.decode()}\n\n{traceback.format_exc()}", errors="backslashreplace"
            )


def main(name, folder, seconds=600):
    corpus, findings = Path(folder, "corpus"), Path(folder, "findings")
    for each in corpus, findings:
        each.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPROF, _hang)
    # Tasks load their modules late, so the hook stays in place for the whole run.
    with atheris.instrument_imports(include=PACKAGES):
        target = importlib.import_module(f"fuzz.{name}").Target(Path(tempfile.mkdtemp(dir=folder)))
        seeds = target.seeds()
        for number, seed in enumerate(seeds):
            with suppress(Exception):
                target.check(seed)  # Loads the modules, which is neither a hang nor runaway memory.
            (corpus / f"seed-{number}").write_text(json.dumps(seed))
        options = ["-max_len=30000", "-len_control=0", "-cross_over=0", "-rss_limit_mb=0"]
        atheris.Setup(
            [sys.argv[0], str(corpus), f"-artifact_prefix={findings}/", *options],
            Run(target, findings, float(seconds)).one,
            # `Fuzz` puts the real function in the place of `atheris.Mutate`.
            custom_mutator=Mutator(seeds, lambda data, most: atheris.Mutate(data, most)),
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
