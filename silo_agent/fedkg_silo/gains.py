"""The gain from joining, measured after each job. It is kept in the audit log, so it outlives the models."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from prometheus_client import Metric

from fedkg.service.metrics import gauge
from fedkg.task.gain import Gain
from fedkg_silo.registry import Dataset


class Measured(NamedTuple):
    time: datetime
    job: int
    gain: Gain


def measured(dataset: Dataset) -> list[Measured]:
    """Oldest first."""
    return [
        Measured(datetime.fromisoformat(entry["time"]), entry["number"], Gain.parse(entry["gain"]))
        for entry in dataset.gains
        if entry["gain"]
    ]


def gain_metrics(datasets: Iterable[Dataset]) -> Iterator[Metric]:
    samples = [
        ([dataset.name, latest.gain.metric, part.name, bound], value)
        for dataset in datasets
        for latest in measured(dataset)[-1:]
        for part in latest.gain.parts
        for bound, value in zip(("estimate", "low", "high"), (part.gain, *part.interval), strict=True)
    ]
    meaning = "The latest gain over fitting alone, and the ends of its 95% interval. Positive is better."
    yield gauge("fedkg_silo_gain", meaning, ["dataset", "metric", "rows", "bound"], samples)
