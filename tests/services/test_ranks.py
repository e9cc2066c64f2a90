"""A silo as several ranks: on loopback, and on two machines that are network namespaces."""

import os
import socket
import ssl
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from federations import QUICK, listening_ports, wait_for
from fedkg.errors import FedkgError, InputError, RankLostError, StateError
from fedkg_cli.federation import LocalFederation
from fedkg_silo import rank_links, ranks
from fedkg_silo.versions import Versions

HERE = Path(__file__).parent


def equal_sums(folder):
    steps = np.load(folder / "sums.npz")
    for single, sharded in steps.values():
        assert np.linalg.norm(single) > 1 and np.array_equal(single, sharded)
    return len(steps)


@pytest.mark.promises
def test_two_ranks_sum_to_what_one_process_does(federation, tmp_path):
    port = federation.free_address().rpartition(":")[2]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    subprocess.run([*torchrun, HERE / "ranks_sum.py", tmp_path], check=True, timeout=240)
    assert equal_sums(tmp_path) > 25


PORTS_OF_RANK_AND_LAUNCHER = """
import os, pathlib, sys
from federations import listening_ports
from fedkg_silo import ranks

with ranks.joined(folder := pathlib.Path(sys.argv[1])) as rank:
    (folder / f"ports-{rank}").write_text(str(listening_ports(os.getpid()) | listening_ports(os.getppid())))
    if rank:
        ranks.follow()
"""


@pytest.mark.promises
def test_torchrun_with_fedkgs_backend_leaves_no_port_open(tmp_path):
    # The entry point as the project declares it, whatever was installed.
    declared = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]["entry-points"]
    (installed := tmp_path / "fedkg-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: fedkg\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(
        f"[torchrun.handlers]\nfedkg = {declared['torchrun.handlers']['fedkg']}"
    )
    (script := tmp_path / "rank.py").write_text(PORTS_OF_RANK_AND_LAUNCHER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=fedkg"]
    path = os.pathsep.join([str(tmp_path), str(HERE.parent), *sys.path])
    subprocess.run(
        [*torchrun, script, tmp_path], check=True, timeout=240, env=os.environ | {"PYTHONPATH": path}
    )
    assert [each.read_text() for each in tmp_path.glob("ports-*")] == ["set()"] * 2


@pytest.mark.promises
def test_ranks_on_two_machines_show_the_network_nothing_and_admit_no_other_key(tmp_path):
    # In a namespace of processes too, so that none outlives the test.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolated, "ip", "link"], capture_output=True).returncode:
        pytest.skip("it needs iproute2, and the right to make network namespaces")
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    command = [*isolated, sys.executable, HERE / "two_machines.py", tmp_path]
    subprocess.run(command, check=True, timeout=240, env=os.environ | {"PYTHONPATH": path})
    assert equal_sums(tmp_path / "0") > 1
    assert "RefusedError" in (tmp_path / "stranger").read_text()
    traffic = (tmp_path / "traffic").read_bytes()
    sums = sum(sharded.nbytes for _, sharded in np.load(tmp_path / "0/sums.npz").values())
    assert int((tmp_path / "received").read_text()) > sums and len(traffic) > sums / 20
    # In the clear it would hold the job, the file's path and the names in the state.
    assert not any(known in traffic for known in (b"epsilon", b".csv", b"data_offsets", b"fedkg ranks"))


def test_a_silo_of_two_ranks_opens_no_port_finishes_a_job_with_one_ledger_and_stops_cleanly(federation):
    federation.set_up("abc", start=False)
    federation.start("b"), federation.start("c")
    metrics = federation.free_address()
    launcher = LocalFederation(federation.folder).launch(
        "a", ["silo", "run", "--ranks=2", "--metrics", metrics]
    )
    try:
        job = federation.finish(federation.submit("--rounds=2", *QUICK))
        wait_for(Versions(federation.silo("a"), "poi").in_use)
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        assert len(children) == 2
        assert set().union(*map(listening_ports, [launcher.pid, *children])) == {int(metrics.split(":")[1])}
        # gloo's threads could abort a rank as it exited.
        threads = [each for pid in children for each in Path(f"/proc/{pid}/task").glob("*/comm")]
        assert not any("gloo" in each.read_text() for each in threads)
    finally:
        # Killing the launcher would leave its ranks behind.
        launcher.terminate()
    assert launcher.wait() == 0 and job.steps_lost == 0
    assert len(federation.events("a", "release")) == len(federation.events("b", "release"))
    log = federation.log("a").read_text()
    assert log.count('"event": "started"') == log.count('"event": "stopped"') == 1
    assert "forcefully" not in log and "error" not in log


@pytest.fixture
def key(tmp_path):
    rank_links.make_key(tmp_path / rank_links.KEY_FILE)
    return tmp_path / rank_links.KEY_FILE


@pytest.fixture
def leader(key, monkeypatch):
    """The address at which rank 0 of two waits, and its links once it has them."""
    monkeypatch.setattr(rank_links, "_JOIN_S", 30)
    with rank_links.listen("127.0.0.1", 0) as listener, ThreadPoolExecutor() as pool:
        yield listener.getsockname(), pool.submit(rank_links.accept_all, listener, key, 2)


@pytest.mark.promises
def test_rank_0_turns_away_whoever_lacks_the_key_or_does_not_fit_and_goes_on_waiting(leader, key, tmp_path):
    address, links = leader
    socket.create_connection(address).close()
    rank_links.make_key(other := tmp_path / "other.pem")
    for certificate in None, other:
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        if certificate:
            trusting.load_cert_chain(certificate)
        with pytest.raises(RankLostError), trusting.wrap_socket(socket.create_connection(address)) as plain:
            link = rank_links.Link(plain, "rank 0")
            link.send([rank_links._VERSION, b"1", b"2"])
            link.receive()
    for rank, size in (1, 3), (0, 2), (2, 2):
        with pytest.raises(InputError, match="--machines"):
            rank_links.connect(*address, key, rank, size)
    link = rank_links.connect(*address, key, 1, 2)
    link.send([b"", b"sum"])
    assert links.result()[0].receive() == [b"", b"sum"]
    link.connection.close()
    with pytest.raises(RankLostError, match="lost rank 1"):
        links.result()[0].receive()


def test_a_sum_for_a_step_that_rank_0_gave_up_is_not_added_to_the_next(leader, key):
    address, links = leader
    link, total = rank_links.connect(*address, key, 1, 2), np.zeros(1)
    first = ranks._Ranks(0, 2, links.result())
    for value in 1.0, 2.0:
        first.broadcast([ranks._STEP])
        link.send([np.array([value]).tobytes()])
    first.add_sums(total)
    assert total == 2


def test_the_key_is_private_and_kept_and_a_missing_or_damaged_one_is_named(key):
    before = key.read_text()
    rank_links.make_key(key)
    assert key.read_text() == before and key.stat().st_mode & 0o077 == 0
    key.write_text(before[:100])
    with pytest.raises(StateError, match="damaged"):
        rank_links.connect("127.0.0.1", 0, key, 1, 2)
    with pytest.raises(InputError, match="copy it from the first machine"):
        rank_links.connect("127.0.0.1", 0, key.with_name("none"), 1, 2)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--machines=2", "go together"),
        ("--ranks=2 --leader=127.0.0.1:1", "stay on loopback"),
        ("--machines=2 --machine=2", "counts from 0"),
        ("--machines=2 --leader=nowhere", "HOST:PORT"),
    ],
)
def test_options_that_describe_no_layout_are_refused(federation, options, advice):
    with pytest.raises(FedkgError, match=advice):
        federation.run("a", "silo", "run", *options.split())
