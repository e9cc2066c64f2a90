"""The metrics that say how learning goes. They are made from the record of released totals alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from prometheus_client import Metric

from fedkg.engine.history import StepRecord, summarise
from fedkg.service.metrics import Sample, gauge

_ENGINE_METRICS = {
    "loss": ("released_loss", "The released loss per unit, in the stage's last finished round."),
    "clipped": ("clipped_ratio", "The released share of units that were clipped, in that round."),
    "signal_to_noise": ("signal_to_noise_ratio", "The norm of a total's signal over that of its noise."),
    "units": ("released_units", "The released count of units, in that round."),
}
# The scatter of fewer losses says too little about their noise.
_FEWEST_LOSSES = 10

Histories = Mapping[str, Sequence[StepRecord]]
"""By data set."""


def learning_metrics(histories: Histories) -> Iterator[Metric]:
    rounds = {dataset: summarise(records) for dataset, records in histories.items()}
    latest = {
        (dataset, summary.stage, name): value
        for dataset, summaries in rounds.items()
        for summary in summaries
        for name, value in summary.metrics.items()
    }
    for metric, (name, meaning) in _ENGINE_METRICS.items():
        samples = [(key[:2], value) for key, value in latest.items() if key[2] == metric]
        yield gauge(f"fedkg_job_{name}", meaning, ["dataset", "stage"], samples)
    own = [(key, value) for key, value in latest.items() if key[2] not in _ENGINE_METRICS]
    meaning = "The task's own metrics, such as ST-GAN's and GKD's losses."
    yield gauge("fedkg_job_reading", meaning, ["dataset", "stage", "reading"], own)

    # The ratio falls as a stage converges, so only the best round tells whether there ever was a signal.
    ratios = {
        dataset: [each.metrics["signal_to_noise"] for each in summaries if "signal_to_noise" in each.metrics]
        for dataset, summaries in rounds.items()
    }
    best = [([dataset], max(values)) for dataset, values in ratios.items() if values]
    yield gauge("fedkg_job_best_signal_to_noise_ratio", "That of the job's best round.", ["dataset"], best)
    yield from _loss_changes(histories)


def _loss_changes(histories: Histories) -> Iterator[Metric]:
    changes: list[Sample] = []
    errors: list[Sample] = []
    for dataset, records in histories.items():
        for stage, rounds in _step_losses(records).items():
            *earlier_rounds, last = rounds.values()
            earlier = [loss for losses in earlier_rounds for loss in losses]
            if earlier and len(earlier + last) >= _FEWEST_LOSSES:
                # Differences between neighbouring steps show the noise, and little of any trend.
                variance = fmean((b - a) ** 2 for a, b in pairwise(earlier + last)) / 2
                changes.append(([dataset, stage], fmean(last) - fmean(earlier)))
                errors.append(([dataset, stage], math.sqrt(variance / len(last) + variance / len(earlier))))
    for name, meaning, samples in [
        ("change", "The last finished round's loss less the mean of the stage's earlier rounds.", changes),
        ("change_standard_error", "How much of that change the noise would explain.", errors),
    ]:
        yield gauge(f"fedkg_job_loss_{name}", meaning, ["dataset", "stage"], samples)


def _step_losses(records: Sequence[StepRecord]) -> dict[str, dict[int, list[float]]]:
    """Each step's loss per unit, by stage and round."""
    losses: dict[str, dict[int, list[float]]] = {}
    alone = summarise([replace(record, round=record.index) for record in records])
    for record, step in zip(records, alone, strict=True):
        if "loss" in step.metrics:
            losses.setdefault(record.stage, {}).setdefault(record.round, []).append(step.metrics["loss"])
    return losses
