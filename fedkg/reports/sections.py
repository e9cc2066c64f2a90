"""The sections that every task's report has."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from fedkg.engine.history import StepRecord, summarise
from fedkg.privacy.guarantee import Guarantee
from fedkg.reports.section import Section
from fedkg.task.card import ModelCard

NO_PRIVACY = "This method trains without privacy, for comparison only: epsilon does not apply."


def scores_section(cards: Mapping[str, ModelCard]) -> Section:
    first = next(iter(cards.values()))
    names = list(dict.fromkeys(name for card in cards.values() for name in card.scores))
    headings = {"shared": "shared model", "personal": "personal model"}
    return Section(
        title=f"{first.metric} on each silo's own latest data",
        columns=["silo", *(headings.get(name, name) for name in names), "epsilon"],
        rows=[
            [silo, *(card.scores.get(name, "-") for name in names), _epsilon(card.guarantee)]
            for silo, card in cards.items()
        ],
        paragraphs=[
            f"Epsilon covers every job that a model descends from {first.guarantee.conditions}."
            if first.guarantee
            else NO_PRIVACY
        ],
    )


def _epsilon(guarantee: Guarantee | None) -> str | float:
    return guarantee.epsilon if guarantee else "-"


def privacy_section(guarantee: Guarantee | None, *, holds_silo_data: bool) -> Section:
    scope = (
        "This report was made by someone who held a silo's data, and shows figures from it that the "
        "guarantee does not cover. Treat it like the data."
        if holds_silo_data
        else "This report holds only what the silos released, and what follows from that."
    )
    if guarantee is None:
        return Section(title="Privacy", paragraphs=[NO_PRIVACY, scope])
    return Section(
        title="Privacy",
        paragraphs=[
            f"The shared model is differentially private with {guarantee}. This covers the job and "
            "every job that it descends from.",
            f"What is protected: {guarantee.unit}. Whether or not such a unit is in a silo's data, "
            "everything that left the silo is nearly as likely: no outcome's probability changes by more "
            f"than a factor of {math.exp(guarantee.epsilon):,.1f}, plus {guarantee.delta:g}. This holds even "
            f"if the coordinator pools what it saw with up to {guarantee.colluders} of the other silos.",
            "How: no rows left any silo. Each unit's contribution was cut to a fixed size, random noise was "
            "added, and the result was masked so that the coordinator could read only the sum of all silos.",
            "What is not protected: a silo's personal model, which knows that silo's data and stays there; a "
            "silo's overall pattern; and when it was online. A person known to several silos, or used in "
            "other jobs, is protected less than this figure says.",
            scope,
        ],
    )


def learning_section(history: Sequence[StepRecord], lost_share: float) -> Section:
    curves: dict[str, list[tuple[int, float]]] = {}
    for summary in summarise(history):
        for name, value in summary.metrics.items():
            if name == "loss" or name not in ("units", "clipped", "signal_to_noise"):
                title = f"{summary.stage} loss" if name == "loss" else name.replace("_", " ")
                curves.setdefault(title, []).append((summary.last_step + 1, value))
    lost = sum(record.lost for record in history)
    cost = f", with {lost_share:.1%} of the budget" if lost else ""
    text = f"{len(history)} steps, of which {lost} were lost{cost}. Each point is a round, and carries noise."
    curves = {title: points for title, points in curves.items() if len(points) > 1}
    if not curves:
        return Section(title="Learning", paragraphs=[text])
    across = min(len(curves), 3)
    down = math.ceil(len(curves) / across)
    figure = Figure(figsize=(3.3 * across, 2.5 * down), layout="constrained")
    for number, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(down, across, number, title=title, xlabel="step")
        axes.plot(*zip(*points, strict=True), marker=".")
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    return Section(title="Learning", paragraphs=[text], figure=figure)
