"""The sections that every task's report has, besides the gain and privacy."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedkg.engine.history import StepRecord, summarise
from fedkg.reports.charts import Mark, Plot
from fedkg.reports.privacy import NO_PRIVACY, delta_text
from fedkg.reports.run import Run
from fedkg.reports.section import Section
from fedkg.task.registry import get_task

_NOT_CURVES = "units", "clipped", "signal_to_noise"


def scores_section(run: Run) -> Section:
    cards = run.cards
    first = next(iter(cards.values()))
    names = list(dict.fromkeys(name for card in cards.values() for name in card.scores))
    headings = {"shared": "shared model", "personal": "personal model"}
    guarantee = first.guarantee
    return Section(
        title=f"{first.metric}, by silo",
        lead=get_task(run.task).explain_scores(run.context),
        columns=["silo", *(headings.get(name, name) for name in names), "epsilon"],
        rows=[
            [
                silo,
                *(card.scores.get(n, "-") for n in names),
                card.guarantee.epsilon if card.guarantee else "-",
            ]
            for silo, card in cards.items()
        ],
        paragraphs=[
            f"Epsilon measures the loss of privacy, so lower is safer. It covers {guarantee.unit}, over "
            f"every job that a model descends from, at delta {delta_text(guarantee)}, if no more than "
            f"{guarantee.colluders} of the silos collude with the coordinator."
            if guarantee
            else NO_PRIVACY
        ],
    )


def learning_section(history: Sequence[StepRecord], lost_share: float, titles: Mapping[str, str]) -> Section:
    curves: dict[str, list[tuple[int, float]]] = {}
    for summary in summarise(history):
        for name, value in summary.metrics.items():
            if name not in _NOT_CURVES:
                title = f"{summary.stage} loss" if name == "loss" else name.replace("_", " ")
                curves.setdefault(titles.get(title, title), []).append((summary.last_step + 1, value))
    charts = [
        Plot(
            title=title.capitalize(),
            marks=[Mark("line", x, y), Mark("dots", x, y)],
            x_label="step",
            x_kind="whole",
        )
        for title, (x, y) in ((title, np.array(points).T) for title, points in curves.items())
        if len(x) > 1
    ]
    lost = sum(record.lost for record in history)
    cost = f", with {lost_share:.1%} of the budget" if lost else ""
    lead = [f"The job took {len(history)} steps, of which {lost or 'none'} were lost{cost}."]
    if charts:
        lead[0] += (
            " A loss is a model's error in training, so lower is better. Each point is the mean of a round "
            "of steps, and carries the privacy noise."
        )
    return Section(title="Training", lead=lead, charts=charts)
