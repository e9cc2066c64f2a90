import csv
import io
import os
import signal
import subprocess
import sys

import pytest

from federations import write_town

FEDKG = [sys.executable, "-m", "fedkg_cli"]


@pytest.fixture
def start_demo(tmp_path):
    """Each demo has a process group of its own, which shows whatever it leaves behind."""
    started = []

    def start(*options):
        command = [*FEDKG, "demo", *map(str, options), "--out", str(tmp_path / "out")]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, **pipes, text=True, start_new_session=True))
        return started[-1]

    yield start
    for demo in started:
        with pytest.raises(ProcessLookupError):
            os.killpg(demo.pid, signal.SIGKILL)


def test_the_demo_trains_over_the_network_and_its_models_recommend(start_demo, tmp_path):
    data = write_town(tmp_path / "data", ["north", "south", "west"], users=10)
    demo = start_demo("poi", "--data", data, "--epsilon", 9, "--rounds", 3)
    printed, progress = demo.communicate()
    assert demo.returncode == 0, progress
    assert "most visited  shared model  personal model  epsilon" in printed and "9.000" in printed
    assert "Did joining help?" in printed
    assert "synthetic" not in printed + progress and "Sample recommendations" in printed
    assert "Privacy" in (tmp_path / "out/report.html").read_text()

    model = (tmp_path / "out/models/west").rename(tmp_path / "moved")
    (tmp_path / "requests.csv").write_text("user_id,timestamp\nwest-user-1,2025-03-01T09:00:00Z\n")
    files = ["--history", data / "silos/west.csv", "--requests", tmp_path / "requests.csv"]
    rows = list(
        csv.DictReader(io.StringIO(subprocess.check_output([*FEDKG, "recommend", model, *files], text=True)))
    )
    assert len({row["poi_id"] for row in rows}) == 10


def test_the_sales_demo_runs_on_synthetic_retailers_and_says_so(start_demo, tmp_path):
    demo = start_demo("sales", "--rounds", 2)
    printed, progress = demo.communicate()
    assert demo.returncode == 0, progress
    assert "WAPE" in printed and "All of this data is synthetic." in printed
    assert len(list((tmp_path / "out/models").glob("*/model.json"))) == 4


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["Ctrl-C", "to the demo alone"])
def test_an_interrupted_demo_leaves_no_process(start_demo, tmp_path, send):
    demo = start_demo("--data", write_town(tmp_path / "data", "ab"))
    next(line for line in demo.stderr if line.startswith("0/"))
    send(demo.pid, signal.SIGINT if send is os.killpg else signal.SIGTERM)
    _, progress = demo.communicate()
    assert demo.returncode and "Traceback" not in progress
