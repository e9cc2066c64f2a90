"""`silo report`: whether joining has helped this silo, and a statement for its privacy officer.

Every figure comes from the verified audit log and the units' balances. It needs no coordinator.
"""

from collections.abc import Sequence
from datetime import UTC, datetime

from fedkg.privacy.guarantee import Guarantee
from fedkg.reports import privacy
from fedkg.reports.gain import GAIN_COLUMNS, gain_bars, gain_cells, method_of
from fedkg.reports.html import render_template
from fedkg.reports.section import Cell, Figure, Section, counted, listed
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task
from fedkg_silo.budget import Budget, budgets, charges_in_words
from fedkg_silo.gains import measured
from fedkg_silo.history import History
from fedkg_silo.home import Home
from fedkg_silo.lineage import own_units_guarantee
from fedkg_silo.registry import Dataset

_NOTICE = (
    "Confidential. The gains and counts on this page come from this silo's own data, without privacy noise. "
    "It names no user or series."
)


def render(home: Home) -> str:
    history, decisions = History.of(home), home.registry.now()
    datasets = decisions.datasets | decisions.removed
    found = {budget.dataset: budget for budget in budgets(home, read_data=False)}
    guarantees = {name: own_units_guarantee(home, dataset) for name, dataset in datasets.items()}
    learning = [
        each for each in decisions.datasets.values() if not isinstance(get_task(each.task), QueryTask)
    ]

    def about(name: str, text: str) -> str:
        return f"{_title(datasets[name])}: {text}" if len(datasets) > 1 else text

    conclusion = [about(each.name, _latest_gain(each)) for each in learning]
    conclusion += [about(name, _in_brief(guarantee)) for name, guarantee in guarantees.items()]
    sections = [
        *(section for each in learning for section in _gain_sections(each)),
        *(
            _statement(home, each, guarantees[name], found.get(name), history)
            for name, each in datasets.items()
        ),
        _jobs(history),
        _erasures(history, datasets),
        _audit(home, history),
    ]
    name = home.credentials().own.subject.name
    return render_template(
        "report.html",
        title=f"Gain and privacy: {name}",
        confidential=True,
        notice=_NOTICE,
        conclusion=conclusion or ["This silo has registered no data, so nothing has left it."],
        facts={
            "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
            "Silo": name,
            "Data sets": listed([each + " (removed)" * (each in decisions.removed) for each in datasets])
            or "None",
            "Jobs": f"{len(history.jobs)}, listed below" if history.jobs else "None yet",
            "Partners": listed(sorted({each for job in history.jobs for each in job.partners}))
            or "None on record",
        },
        sections=sections,
    )


def _title(dataset: Dataset) -> str:
    """A data set is named after its task unless the operator chose a name."""
    return (dataset.name == dataset.task and get_task(dataset.task).title) or dataset.name


def _latest_gain(dataset: Dataset) -> str:
    gains = measured(dataset)
    return gains[-1].gain.sentence if gains else "The gain is measured after a job, and none has been yet."


def _in_brief(guarantee: Guarantee) -> str:
    if not guarantee.epsilon:
        return "Nothing about this data has left the silo."
    return (
        f"{privacy.strength(guarantee)} That covers all jobs so far, and is epsilon {guarantee.epsilon:.3g}."
    )


def _gain_sections(dataset: Dataset) -> list[Section]:
    if not (gains := measured(dataset)):
        return []
    _, job, latest = gains[-1]
    lines = [
        (f"{time:%Y-%m-%d %H:%M}, job {number}", gain)
        for time, number, gain in reversed(gains)
        # A job with another target has another scale.
        if gain.metric == latest.metric
    ]
    charts = [
        gain_bars(
            f"Gain in {latest.metric} for {name}",
            {label: part for label, gain in lines for part in gain.parts if part.name == name},
        )
        for name in dict.fromkeys(part.name for _, gain in lines for part in gain.parts)
    ]
    now = Section(
        title=f"{_title(dataset)}: did joining help in job {job}?",
        lead=method_of(latest) if latest.parts else [latest.sentence],
        columns=["case", *GAIN_COLUMNS],
        rows=[[part.name, *gain_cells(part)] for part in latest.parts],
    )
    lead = [
        "The newest comes first. Each dot is a gain over fitting alone, and its line is the 95% interval."
    ]
    return (
        [now, Section(title=f"{_title(dataset)}: the gain over time", lead=lead, charts=charts)]
        if charts
        else [now]
    )


def _statement(
    home: Home, dataset: Dataset, guarantee: Guarantee, budget: Budget | None, history: History
) -> Section:
    title = f"{_title(dataset)}: privacy statement"
    if not guarantee.epsilon:
        return Section(title=title, paragraphs=[_in_brief(guarantee)])
    space = home.id_space(dataset)
    jobs = [job for job in history.jobs if job.account.space.overlaps(space)]
    spent = (
        "These figures are the most that all jobs so far, on every data set that may hold the same users or "
        "series, can have cost any one of them."
    )
    if budget:
        span = f"in each {budget.period}" if budget.period else "for life"
        spent += (
            f" The silo's policy stops each at epsilon {budget.epsilon_cap:g} {span}, and allows jobs of "
            f"epsilon {budget.epsilon_per_year:g} a year."
        )
    cohorts = [(members, job.account.colluders) for job in jobs for members in job.cohort_sizes]
    paragraphs = [
        *privacy.protection(guarantee),
        spent,
        privacy.collusion(guarantee, cohorts),
        privacy.NOT_PROTECTED,
    ]
    return Section(title=title, paragraphs=paragraphs)


def _jobs(history: History) -> Section:
    rows: list[Sequence[Cell]] = []
    for job in reversed(history.jobs):
        account = job.account
        ended = datetime.fromtimestamp(account.last_release, UTC) if account.releases else account.accepted
        dates = " to ".join(dict.fromkeys(f"{moment:%Y-%m-%d}" for moment in (account.accepted, ended)))
        rows.append(
            [
                f"Job {account.number}, {account.dataset}",
                dates + ", still open" * account.open,
                listed(sorted(job.partners)) or ("not recorded" if account.releases else "none"),
                job.epsilon,
                account.colluders,
                account.releases,
                Figure(f"{job.bytes / 1e6:,.2f}"),
            ]
        )
    return Section(
        title="What left the silo",
        lead=[
            privacy.WHAT_LEAVES,
            "Each such sum is a release. Besides releases, the coordinator learnt the silo's name, public "
            "keys, limits and trusted partners, its data sets' names and tasks, the total cost of its jobs, "
            "and whether it accepted each job. No model, score or exact count of users was sent.",
        ],
        columns=["job", "dates", "partners", "epsilon", "colluders allowed", "releases", "MB sent"],
        rows=rows,
        paragraphs=["Epsilons do not simply add: two jobs at 4 cost 5.9."]
        if rows
        else ["No job has run yet."],
    )


def _erasures(history: History, datasets: dict[str, Dataset]) -> Section:
    rows: list[Sequence[Cell]] = []
    for entry in reversed(history.erasures):
        waiting = any(each.time == entry["time"] for each in datasets[entry["dataset"]].pending_erasures)
        state = "left out; the models await their refit" if waiting else "left out; no model knows them"
        rows.append([entry["time"][:16].replace("T", " "), entry["dataset"], len(entry["units"]), state])
    text = (
        "A forgotten user or series is left out of every later job and answer, and the silo's models are "
        "replaced. Releases that had left cannot be recalled, and keep the protection stated above."
    )
    return Section(
        title="Erasures",
        lead=[text if rows else "Nobody has been forgotten."],
        columns=["time, UTC", "data set", "ids", "state"],
        rows=rows,
    )


def _audit(home: Home, history: History) -> Section:
    text = (
        f"The log's {counted(history.head.number, 'entry', 'entries')} form an unbroken hash chain, which "
        "ends in the head below. Keep this page outside the silo's machine. If the log is later cut or "
        "rewritten, “fedkg silo audit --expect HEAD” fails."
    )
    return Section(title="Audit log", paragraphs=[text, history.head.hash, *charges_in_words(home)])
