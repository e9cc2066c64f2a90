"""A silo under torchrun, with two ranks on loopback."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from federations import QUICK, wait_for
from fedkg_cli.federation import LocalFederation
from fedkg_silo.versions import Versions


def torchrun(federation):
    port = federation.free_address().rpartition(":")[2]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return [sys.executable, "-m", "torch.distributed.run", *options]


@pytest.mark.promises
def test_two_ranks_sum_to_what_one_process_does(federation, tmp_path):
    script = Path(__file__).with_name("ranks_sum.py")
    subprocess.run([*torchrun(federation), script, tmp_path], check=True, timeout=240)
    steps = np.load(tmp_path / "sums.npz")
    assert len(steps) > 25
    for single, sharded in steps.values():
        assert np.linalg.norm(single) > 1 and np.array_equal(single, sharded)


def test_a_silo_under_torchrun_finishes_a_job_with_one_ledger_and_stops_cleanly(federation):
    federation.set_up("abc", start=False)
    federation.start("b"), federation.start("c")
    launcher = LocalFederation(federation.folder)
    launcher.program = lambda name: [*torchrun(federation), "-m", "fedkg_cli"]
    launcher.start("a")
    try:
        job = federation.finish(federation.submit("--rounds=2", *QUICK))
        wait_for(Versions(federation.silo("a"), "poi").in_use)
    finally:
        # Killing torchrun would leave its ranks behind.
        launcher.stop("a")
    assert job.steps_lost == 0
    assert len(federation.events("a", "release")) == len(federation.events("b", "release"))
    log = federation.log("a").read_text()
    assert log.count('"event": "started"') == log.count('"event": "stopped"') == 1
    assert "forcefully" not in log
