"""What is known of a job's steps outside the silos, and how noisy metrics become a curve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean


@dataclass(frozen=True)
class StepRecord:
    index: int
    stage: str
    round: int
    lost: bool
    metrics: Mapping[str, float]
    """The released sums `units`, `loss` and `clipped`, `signal_to_noise`, and the task's own metrics."""


@dataclass(frozen=True)
class RoundSummary:
    stage: str
    last_step: int
    metrics: Mapping[str, float]
    """Means over the round. `loss` and `clipped` are per unit."""


def summarise(records: Sequence[StepRecord]) -> list[RoundSummary]:
    """One step's count of units is too noisy to divide by, so the whole stage's mean count is used."""
    counts: dict[str, list[float]] = {}
    for record in records:
        if "units" in record.metrics:
            counts.setdefault(record.stage, []).append(record.metrics["units"])
    units = {stage: max(fmean(values), 1.0) for stage, values in counts.items()}
    summaries = []
    for (stage, _), members in groupby(records, lambda record: (record.stage, record.round)):
        steps = list(members)
        names = {name for step in steps for name in step.metrics}
        means = {name: fmean(s.metrics[name] for s in steps if name in s.metrics) for name in sorted(names)}
        if "loss" in means:
            means["loss"] /= units[stage]
        if "clipped" in means:
            means["clipped"] = min(max(means["clipped"] / units[stage], 0.0), 1.0)
        summaries.append(RoundSummary(stage, steps[-1].index, means))
    return summaries
