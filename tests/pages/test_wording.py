"""What the pages say, and where their charts put things."""

import html
import math
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedkg.errors import StateError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.privacy.guarantee import Guarantee
from fedkg.reports import privacy
from fedkg.reports.charts import Mark, Plot
from fedkg.reports.drawing import draw
from fedkg.reports.page import render
from fedkg_silo import personal, report
from fedkg_silo.home import Home
from lone_silo import Operator, after_jobs_of_its_own


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


@pytest.mark.parametrize("epsilon", [1, 4, 8])
def test_the_stated_strength_is_that_of_the_likelihood_ratio_attack(epsilon):
    cost = cost_of(epsilon, 1e-6)
    absent, present = np.random.default_rng(0).normal(size=(2, 400_000)) + np.array([[0], [math.sqrt(cost)]])
    found = 100 * np.mean(present > np.quantile(absent, 0.99))
    assert found - 0.2 <= privacy.members_found(cost) < found + 1.2


def test_collusion_beyond_c_is_stated_from_the_noise_that_is_left():
    guarantee, cost = Guarantee(epsilon=4, delta=1e-6, unit="a user", colluders=3), cost_of(4, 1e-6)
    assert "at most 7 in 100" in privacy.strength(guarantee)
    text = privacy.collusion(guarantee, [(9, 3)])
    assert "With 4 silos" in text
    assert re.findall(r"up to (\d+) in", text) == [
        str(privacy.members_found(cost * each)) for each in (6 / 5, 6)
    ]


@pytest.mark.parametrize("task", ["poi", "sales", "tabular", "statistics"])
def test_a_report_leads_with_confidentiality_and_its_conclusion_and_leaves_no_silo_out(crowded, task):
    run = crowded(task)
    page = render(run)
    head = words(page.partition("<section>")[0])
    assert head.startswith("Confidential.") and f"{run.date:%Y-%m-%d}" in head and "false alarm" in head
    assert ("alone" in head) == (task != "statistics") and all(name in head for name in run.silos)
    assert not re.search(r"\b(poi|gkd|pkd|stgan|fedavg|teacher|student|nan)\b", words(page), re.I)
    captions = re.findall("<figcaption>(.*?):", page)
    assert task not in ("poi", "sales") or set(run.silos) <= set(captions)
    released = words(render(replace(run, tables={}, models={}, gains={}, number=7, finished=False)))
    assert released.startswith("No confidential") and "Job 7, not finished" in released


def test_a_gap_in_the_dates_keeps_its_width_and_breaks_a_line():
    days, sales = np.array([0, 1, 2, 3, 40]) + 20_000, [1, 2, np.nan, 2, 1]
    [line] = draw(Plot(title="", marks=[Mark("line", days, sales)], x_kind="day")).paths
    x = [int(each) for each in re.findall(r"(\d+) \d+", line.data)]
    assert line.data.count("M") == 2 and (x[3] - x[2]) / (x[1] - x[0]) == pytest.approx(37, rel=0.05)


@given(st.lists(st.floats(width=32), max_size=5), st.sampled_from(["line", "dots", "band", "ranges"]))
def test_any_numbers_can_be_drawn_with_a_few_short_labels(values, kind):
    drawing = draw(Plot(title="", marks=[Mark(kind, range(len(values)), values, values)]))
    assert all(re.fullmatch(r"[MVh\d -]*", path.data) for path in drawing.paths)
    assert 1 <= len(drawing.y_ticks) <= 6
    assert all(0 <= tick.percent <= 100 and len(tick.text) <= 16 for tick in drawing.y_ticks)


def test_a_silos_report_states_what_its_log_holds(tmp_path):
    hub = after_jobs_of_its_own(tmp_path)
    home = hub.homes["a"]
    text, spent = words(report.render(home)), home.ledger.spent("poi")
    assert (
        f"epsilon {epsilon_of(spent, 1e-6):.3g}" in text
        and f"most {privacy.members_found(spent)} in 100" in text
    )
    assert re.search(
        r"Job 2, poi \S+ b-partner and d-partner .* Job 1, poi \S+ b-partner and c-partner", text
    )
    assert home.journal.head().hash in text and "await their refit" in text and "a-user" not in text
    assert "job 1" in text.partition("the gain over time")[2] and "If too many collude" in text
    personal.catch_up(home, "poi")
    assert "no model knows them" in words(report.render(home))

    hub.homes["d"].folder.rename(tmp_path / "silo")
    with Operator(tmp_path) as operator:
        assert operator.command("report", "--out", tmp_path / "page.html")[0] == 0
    assert "Nothing about this data has left" in (tmp_path / "page.html").read_text()
    assert (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600

    home.database.run("UPDATE journal SET body = replace(body, 'c-partner', 'x')")
    with pytest.raises(StateError, match="damaged"):
        report.render(Home(home.folder))


def test_simulate_without_data_runs_the_synthetic_example_and_prints_the_gain(tmp_path):
    command = [sys.executable, "-m", "fedkg_cli", "simulate", "tabular"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert re.search("alone +joined +gain +95% interval", printed) and "\nall silos " in printed
    assert printed.endswith("All of this data is synthetic.\n")
    assert words((tmp_path / "fedkg-simulation/report.html").read_text()).startswith("Nothing confidential")
