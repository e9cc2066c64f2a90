"""The coordinator's metrics. They depend on a silo's data only through releases and timing."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager

from prometheus_client import Counter, Gauge, Histogram, Metric

from fedkg.engine.history import StepRecord
from fedkg.service.metrics import EPSILON_LABELS, AtScrape, gauge, new_registry
from fedkg.task.stage import Step
from fedkg_coordinator.jobs import JobRecord, Jobs, model_guarantee
from fedkg_coordinator.learning_metrics import learning_metrics
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.states import RUNNABLE, JobState
from fedkg_coordinator.submissions import Submissions

_SECONDS = [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300]


class CoordinatorMetrics:
    def __init__(self, jobs: Jobs, roster: Roster, mailboxes: Mailboxes) -> None:
        self._jobs, self._roster, self._mailboxes = jobs, roster, mailboxes
        self._submissions = Submissions(jobs, roster, mailboxes)
        self._cohort: Collection[str] = ()
        self._answer_seconds: dict[str, float] = {}
        self.registry = registry = new_registry()
        self.calls = Counter(
            "fedkg_rpcs", "Calls, by method and outcome.", ["method", "code"], registry=registry
        )
        self.server_expiry = Gauge(
            "fedkg_server_certificate_expiry_timestamp_seconds",
            "When the coordinator's own certificate expires.",
            registry=registry,
        )
        self.authority_expiry = Gauge(
            "fedkg_authority_expiry_timestamp_seconds",
            "When the certificate authority expires. During a rotation, the previous one.",
            registry=registry,
        )
        self._phases = Histogram(
            "fedkg_step_phase_duration_seconds",
            "Time in each phase: muster, prepare, collect, absorb and commit.",
            ["phase"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._steps = Counter("fedkg_steps", "Steps, by outcome.", ["outcome"], registry=registry)
        self._bytes = Counter("fedkg_received_bytes", "Bytes of releases received.", registry=registry)
        for outcome in "completed", "lost":
            self._steps.labels(outcome)
        registry.register(AtScrape(self._state))

    def phase(self, name: str) -> AbstractContextManager[object]:
        return self._phases.labels(name).time()

    def stepped(self, *, lost: bool) -> None:
        self._steps.labels("lost" if lost else "completed").inc()

    def released(self, silo: str, size: int, seconds: float) -> None:
        self._bytes.inc(size)
        self._answer_seconds[silo] = seconds

    def show_cohort(self, cohort: Collection[str]) -> None:
        self._cohort = cohort

    def _state(self) -> Iterator[Metric]:
        yield from self._members()
        jobs = self._jobs.in_states(JobState)
        counts = [([state], sum(job.state == state for job in jobs)) for state in JobState]
        yield gauge("fedkg_jobs", "Jobs, by state.", ["state"], counts)
        # One job per data set, so that series do not pile up: one that runs, else waits, else changed last.
        started = sorted(
            (job for job in jobs if job.state != JobState.QUEUED),
            key=lambda job: (job.state == JobState.RUNNING, job.state in RUNNABLE, job.changed),
        )
        shown = list({job.dataset: job for job in started}.values())
        yield from _progress(shown)
        yield from _epsilons(self._jobs, shown)
        yield from learning_metrics({job.dataset: self._finished_rounds(job) for job in shown})
        yield gauge(
            "fedkg_member_affordable_jobs",
            "How many more jobs like this one the silo says that its budget pays for.",
            ["dataset", "silo"],
            [
                ([job.dataset, silo], left)
                for job in shown
                for silo, left in self._submissions.runs_left(job.spec).items()
            ],
        )

    def _members(self) -> Iterator[Metric]:
        silos = self._roster.silos()
        yield gauge(
            "fedkg_cohort_size", "Members of the cohort that is training.", [], [([], len(self._cohort))]
        )

        def by_silo(name: str, meaning: str, values: Mapping[str, float]) -> Metric:
            samples = [([silo], values[silo]) for silo in silos if silo in values]
            return gauge(f"fedkg_member_{name}", meaning, ["silo"], samples)

        yield by_silo(
            "connected", "1 while the silo is connected.", {s: self._mailboxes[s].connected for s in silos}
        )
        yield by_silo("in_cohort", "1 while the silo trains.", {s: s in self._cohort for s in silos})
        yield by_silo("answer_seconds", "How long the silo's last release took.", self._answer_seconds)
        expiries = {member.name: member.expires for member in self._roster.members()}
        yield by_silo(
            "certificate_expiry_timestamp_seconds", "When the silo's certificate expires.", expiries
        )

    def _finished_rounds(self, job: JobRecord) -> list[StepRecord]:
        """A round's first few steps alone would be far noisier than its mean."""
        records = self._jobs.history(job.number)
        while records and not job.spec.steps[records[-1].index].ends_round:
            records.pop()
        return records


def _step_of(job: JobRecord) -> Step:
    return job.spec.steps[min(job.next_step, len(job.spec.steps) - 1)]


_PROGRESS: dict[str, tuple[str, Callable[[JobRecord], float]]] = {
    "number": ("The job that the other job metrics describe.", lambda job: job.number),
    "steps_planned": ("Steps in its plan.", lambda job: len(job.spec.steps)),
    "steps_done": ("Steps taken, lost ones included.", lambda job: job.next_step),
    "steps_lost": ("Steps lost.", lambda job: job.lost),
    "paused_itself": ("1 if it has paused itself, and waits for an admin.", lambda job: job.paused_itself),
    "round": ("The round under way in its stage, from 1.", lambda job: _step_of(job).round + 1),
    "rounds_planned": ("Rounds in that stage.", lambda job: _step_of(job).stage.rounds),
    "least_cohort": ("The fewest silos that it runs with.", lambda job: job.spec.least_cohort),
    "changed_timestamp_seconds": ("Its last step or change of state.", lambda job: job.changed),
}


def _progress(jobs: list[JobRecord]) -> Iterator[Metric]:
    for name, (meaning, read) in _PROGRESS.items():
        yield gauge(f"fedkg_job_{name}", meaning, ["dataset"], [([job.dataset], read(job)) for job in jobs])
    states = [([job.dataset, state], job.state == state) for job in jobs for state in JobState]
    yield gauge("fedkg_job_state", "1 for the job's state.", ["dataset", "state"], states)
    stages = [([job.dataset, job.task, _step_of(job).stage.name], 1) for job in jobs]
    yield gauge("fedkg_job_stage_info", "The stage under way.", ["dataset", "task", "stage"], stages)


def _epsilons(store: Jobs, jobs: list[JobRecord]) -> Iterator[Metric]:
    spent, planned = [], []
    for job in jobs:
        spec, ancestors = job.spec, store.ancestors(job)
        so_far = model_guarantee(spec, job.cost, ancestors)
        conditions = [job.dataset, so_far.unit, f"{so_far.delta:g}", so_far.colluders]
        spent.append((conditions, so_far.epsilon))
        planned.append((conditions, model_guarantee(spec, spec.cost_of(spec.steps), ancestors).epsilon))
    yield gauge("fedkg_job_epsilon_spent", "Epsilon so far, with the job's ancestors.", EPSILON_LABELS, spent)
    yield gauge(
        "fedkg_job_epsilon_planned", "Epsilon at the job's end, with its ancestors.", EPSILON_LABELS, planned
    )
