import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedkg
from federations import write_town
from fedkg.task.registry import get_task
from fedkg.tasks.poi.shared.stages import initial_state

CHINESE = "上海第一百货南京东路旗舰店"
LONG = "regional_wholesale_and_distribution_cooperative_of_the_"
MARKUP = '<img src="x" onerror="console.error(1)">'


def sales_rows(seed):
    """Large sales, long and Chinese names, and a gap in the last fortnight."""
    rng, dates = np.random.default_rng(seed), pd.date_range(end="2024-10-20", periods=90)
    dates = dates.delete([80, 81, 82])
    return pd.concat(
        pd.DataFrame({"series_id": f"{CHINESE} {LONG}{number}", "date": dates}).assign(
            promo=(promo := rng.integers(2, size=len(dates))),
            sales=rng.poisson(2e6 * (1 + promo + dates.day_of_week / 7)),
        )
        for number in range(4)
    )


def statistics_job():
    labels = [CHINESE, f"{LONG}north", f"{LONG}south", MARKUP]
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"kind": rng.choice(labels, 3000), "amount": rng.gamma(2, 2e5, 3000)})
    kind, amount = {"name": "kind", "values": labels}, {"name": "amount", "low": 0, "high": 2e6}
    queries = [
        {"name": f"{MARKUP} {CHINESE}", "measure": "rows", "by": [kind]},
        {"name": "mean", "measure": "mean", "of": amount, "by": [kind]},
        {"name": "histogram", "measure": "histogram", "of": amount, "by": [kind]},
        {"name": "total", "measure": "sum", "of": amount},
    ]
    bounds = {"max_groups": 1, "max_rows": 1}
    return {"north": rows, "south": rows}, {"queries": [query | bounds for query in queries]}


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    """By task: a small private job, and the folder with its models and data."""
    done = {}

    def job(task):
        if task not in done:
            folder = tmp_path_factory.mktemp(task)
            if task == "poi":
                data = write_town(folder / "data", ["north", "south"], users=40)
                settings = {"rounds": 2, "stgan": False}
            elif task == "sales":
                data = {"north": sales_rows(0), "south": sales_rows(1)}
                settings = {"horizon": 14, "known_ahead": ["promo"], "rounds": 2, "steps": 2}
            elif task == "statistics":
                data, settings = statistics_job()
            else:
                settings = get_task(task).write_demo_data(data := folder / "data")
            done[task] = fedkg.simulate(task, data, folder, settings=settings, gain=True), folder
        return done[task]

    return job


@pytest.fixture(scope="session")
def crowded(jobs):
    """A task's run, with its silos repeated until there are thirteen, under names that differ at the end."""

    def run_of(task):
        run = jobs(task)[0]
        if task == "poi":  # An untrained generator makes the same charts, and takes no time.
            context = replace(run.context, settings=run.context.settings.model_copy(update={"stgan": True}))
            state = {**initial_state(context, None), **run.state}
            model = get_task(task).fit(run.tables["north"], context, state, None).model
            models = run.models | {"north": model.with_card(run.cards["north"])}
            run = replace(run, context=context, state=state, models=models)
        names = dict(zip((f"{LONG}{n}" for n in range(1, 14)), [*run.tables] * 7, strict=False))
        parts = {part: getattr(run, part) for part in ("tables", "models", "gains")}
        repeated = {
            part: {new: each[old] for new, old in names.items() if each} for part, each in parts.items()
        }
        return replace(run, silos=list(names), **repeated)

    return run_of


@pytest.fixture(scope="module")
def browser():
    """For one module, since Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "these tests need Chromium on the PATH; .ci/install-tools installs it"
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    flags = [*(f"--disable-{each}" for each in quiet), "--no-first-run"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)
