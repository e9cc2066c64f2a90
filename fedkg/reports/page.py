"""A job's report: the conclusion first, then the evidence."""

from collections.abc import Sequence
from pathlib import Path

from fedkg.reports import gain, privacy
from fedkg.reports.html import render_template
from fedkg.reports.run import Run
from fedkg.reports.section import Section, listed
from fedkg.reports.sections import learning_section, scores_section
from fedkg.storage.files import write_private
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task

_METHODS = {
    "private": "Together, with privacy",
    "alone": "Each silo alone",
    "pooled": "All silos' data in one place, without privacy",
    "fedavg": "Federated averaging, without privacy",
    "published": "The published method, without privacy",
}


def sections_of(run: Run) -> list[Section]:
    task = get_task(run.task)
    sections = [gain.gain_section(run.gains), *gain.slices_section(run.gains)] if run.gains else []
    if run.cards:
        silos = {name: (run.tables[name], run.models[name]) for name in run.cards}
        sections += [scores_section(run), *task.silo_sections(run.context, silos)]
    if run.state is not None:
        released = task.released_sections(run.context, run.state)
        # A query's answer is what its reader came for.
        sections = [*released, *sections] if isinstance(task, QueryTask) else [*sections, *released]
    if run.history and not isinstance(task, QueryTask):
        sections.append(learning_section(run.history, run.lost_share, task.curve_titles))
    return [*sections, privacy.privacy_section(run.guarantee, len(run.silos))]


def _conclusion(run: Run) -> Sequence[str]:
    if run.gains:
        opening = gain.conclusion_of(run.gains)
    elif not run.guarantee:
        opening = []
    elif isinstance(get_task(run.task), QueryTask):
        opening = ["The silos' joint figures are below, each with an interval for the privacy noise."]
    elif run.cards:
        opening = ["Each silo has a personal model. The gain over fitting alone was not measured."]
    else:
        opening = [
            "The shared model is trained." if run.finished else "The shared model is only partly trained.",
            "Only a silo can tell whether joining helped it. Its operator sees that in the silo's own "
            "report.",
        ]
    return [*opening, privacy.strength(run.guarantee) if run.guarantee else privacy.NO_PRIVACY]


def _notice(run: Run) -> str:
    if run.synthetic:
        return "Nothing confidential: all of this data is synthetic."
    if run.cards:
        return "Confidential. This page shows silos' own data, without privacy noise. Treat it like the data."
    return (
        "No confidential rows or figures. This page holds only what the silos released, under privacy noise."
    )


def render(run: Run) -> str:
    task = get_task(run.task)
    facts = {
        "Date": f"{run.date:%Y-%m-%d %H:%M} UTC",
        "Job": f"{run.number}{'' if run.finished else ', not finished'}" if run.number else "A simulation",
        "Method": _METHODS.get(run.method, run.method),
        "Silos": listed(run.silos),
    }
    return render_template(
        "report.html",
        title=task.title or task.name,
        confidential=bool(run.cards) and not run.synthetic,
        notice=_notice(run),
        conclusion=_conclusion(run),
        facts={name: value for name, value in facts.items() if value},
        sections=sections_of(run),
    )


def write_report(path: Path, run: Run) -> None:
    write_private(path, render(run))
