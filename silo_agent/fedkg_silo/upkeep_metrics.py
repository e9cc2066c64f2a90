"""The state of a silo's data and erasures. The agent and servers both export it, as either may run alone."""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime

from prometheus_client import Metric

from fedkg.service.metrics import gauge
from fedkg_silo.home import Home
from fedkg_silo.intake import Intake
from fedkg_silo.registry import Dataset


def upkeep_metrics(home: Home, datasets: Iterable[Dataset]) -> Iterator[Metric]:
    rejected, waiting, fits = [], [], []
    for dataset in datasets:
        labels, pending = [dataset.name], dataset.pending_erasures
        rejected.append((labels, float(bool(Intake(home, dataset.name).status().fault))))
        age = time.time() - datetime.fromisoformat(pending[0].time).timestamp() if pending else 0
        waiting.append((labels, age))
        fits.append((labels, float(dataset.rejected_in_a_row)))
    for name, meaning, samples in [
        ("data_rejected", "1 if the file was missing, unreadable or collapsed when last read.", rejected),
        ("erasure_wait_seconds", "The age of the oldest erasure that waits for a refit, or 0.", waiting),
        ("fits_rejected", "Fits that were rejected since a model was last put in use.", fits),
    ]:
        yield gauge(f"fedkg_silo_{name}", meaning, ["dataset"], samples)
