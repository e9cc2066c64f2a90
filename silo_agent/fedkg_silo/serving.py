"""`silo serve`: the model in use over HTTP, with each new model and each newly accepted file swapped in."""

import threading
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import Metric

from fedkg.service.metrics import gauge
from fedkg.serving.access import made_token_file
from fedkg.serving.server import Served, serve
from fedkg.task.registry import get_task
from fedkg_silo.home import Home
from fedkg_silo.in_use import InUse
from fedkg_silo.upkeep_metrics import upkeep_metrics


def _state(home: Home, name: str, in_use: InUse) -> Iterator[Metric]:
    meaning = "1 while the new model or data cannot be loaded."
    parts = [([name, part], float(part in in_use.failing)) for part in ("model", "data")]
    yield gauge("fedkg_serve_swap_failing", meaning, ["dataset", "part"], parts)
    yield from upkeep_metrics(home, (d for d in home.registry.now().datasets.values() if d.name == name))


def run(folder: Path, name: str | None, address: str, token_file: Path | None, workers: int) -> None:
    opened = Home(folder)
    dataset = opened.registry.now().dataset(name)
    # An SQLite connection must not cross a fork.
    opened.database.close()

    def load(first: bool) -> Served:
        home = Home(folder)
        in_use = InUse(home, dataset.name)
        for work in [in_use.follow, *[in_use.refit_after_erasures] * first]:
            threading.Thread(target=work, daemon=True).start()
        return Served(get_task(dataset.task), in_use, lambda: _state(home, dataset.name, in_use))

    serve(load, address, token_file or made_token_file(opened.token_path), workers)
