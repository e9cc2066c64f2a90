import csv
import io
import os
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fedkg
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


@pytest.mark.operations
def test_a_young_silo_gets_its_categories_seasons_over_the_network(start_demo, tmp_path):
    """Synthetic weekly sales. Ice sells in summer and soup in winter, so their mean season is flat."""
    rng, weeks = np.random.default_rng(0), pd.date_range("2022-01-03", periods=130, freq="7D")
    summer, silos = -np.cos(2 * np.pi * weeks.day_of_year.to_numpy() / 365), tmp_path / "data/silos"
    silos.mkdir(parents=True)
    for name, (count, first) in {"north": (50, 0), "south": (50, 0), "young": (3, 96)}.items():
        rows = pd.concat(
            pd.DataFrame({"series_id": f"{aisle}{index}", "date": weeks, "aisle": aisle, "sales": sales})[
                first:104
            ]
            for aisle, sign in {"ice": 1, "soup": -1}.items()
            for index, sales in enumerate(rng.poisson(400 * np.exp(0.3 * sign * summer), (count, 130)))
        )
        rows.to_csv(silos / f"{name}.csv", index=False)
    demo = start_demo("sales", "--data", silos.parent, "--horizon", 26, "--rounds", 1, "--epsilon", 8)
    _, progress = demo.communicate()
    assert demo.returncode == 0, progress
    said = fedkg.load(tmp_path / "out/models/young").forecast(silos / "young.csv", by="aisle")
    ice, soup = said.forecast.reshape(2, 26)
    assert ice[-4:].mean() > 1.2 * ice[:4].mean() and soup[-4:].mean() < soup[:4].mean() / 1.2
