"""A job's default c, its lineage, and who is given its model."""

import asyncio

import pytest

from federations import QUICK, Federation, wait_for, write_town
from fedkg.engine.history import StepRecord
from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError, RefusedError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.task.base import Task
from fedkg.task.registry import get_task
from fedkg.task.stage import COORDINATOR_ONLY
from fedkg.transport.client import enrolment_statement
from fedkg_coordinator import views
from fedkg_coordinator.access import CALLER
from fedkg_coordinator.home import Home
from fedkg_coordinator.outcomes import outcomes_for
from fedkg_coordinator.server import assemble
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_coordinator.states import JobState
from fedkg_coordinator.training import open_job
from fedkg_crypto.certificates import Role, Subject, TlsKey
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import joining
from fedkg_silo.shared_model import stored_job
from stand_ins import StandInSilo, set_policy

pytestmark = pytest.mark.promises
POI = wire.Dataset(task="poi", name="poi")
SHORT = (*QUICK, "--rounds=1", "--set=steps=1")


class Hub:
    def __init__(self, folder):
        self.home = Home.create(folder / "hub", CoordinatorSettings(address="localhost:1"))
        self.public = get_task("poi").pack_public(write_town(folder / "data", []) / "catalog.csv")
        self.restart()

    def restart(self):
        self.service, _, self.metrics = assemble(Home(self.home.folder))
        self.jobs, self.roster = self.service.jobs, self.service.roster

    def enrol(self, names):
        for name in names:
            key, request = IdentityKey.generate(), TlsKey().signing_request()
            invited = self.roster.invite(name, "silo", request, 60, by="test").subject
            self.roster.enrol(invited, request, key.identity.raw, key.sign(enrolment_statement(request)))

    def state(self, names, *, trusting, floor=1):
        trusted = [self.roster.silos()[name].fingerprint for name in trusting]
        for name in names:
            self.roster.record_status(
                name, wire.SiloStatus(trusted=trusted, datasets=[POI], least_colluders=floor)
            )

    def queue(self, **choices):
        request = JobRequest(task="poi", settings={"stgan": False}, **choices)
        return self.service.submissions.queue(request, self.public, by="test")

    def revise(self, number):
        return self.service.submissions.revise(self.jobs.get(number))

    def finish(self, number, members="abc"):
        """As the runner would, with the first state standing in for every step's."""
        self.revise(number)
        job, snapshot = open_job(self.jobs, self.jobs.get(number))
        self.jobs.note_attendance(number, members, {})
        with self.service.home.database.transaction():
            for step in job.spec.steps:
                record = StepRecord(step.index, step.stage.name, step.round, False, {})
                self.jobs.commit(number, record, snapshot, members)
        self.jobs.move(number, JobState.FINISHED)
        return number

    def outcomes(self, name):
        return list(outcomes_for(self.jobs, self.service.sharing, name, wire.SiloStatus(datasets=[POI])))

    def can_fetch(self, name, digest, role=Role.SILO):
        async def fetch():
            CALLER.set(Subject(name, role, ""))
            return await self.service.Fetch(wire.FetchRequest(digest=digest), None)

        try:
            return bool(asyncio.run(fetch()).data)
        except RefusedError:
            return False


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    hub.enrol("abcde")
    return hub


def test_the_default_c_meets_every_floor_that_a_cohort_can(hub):
    def default():
        spec = hub.jobs.get(hub.queue()).spec
        return spec.colluders, spec.least_cohort

    hub.state("abcde", trusting="abcde")
    assert default() == (1, 3)
    hub.state("a", trusting="abcde", floor=2)
    hub.restart()
    assert default() == (2, 4)
    hub.state("b", trusting="abcde", floor=200)
    assert default() == (2, 4)
    hub.state("bcde", trusting="bcde")
    assert default() == (1, 3)


def test_a_job_that_has_not_started_rises_to_floors_stated_after_it_was_queued(hub):
    default, explicit, started = hub.queue(), hub.queue(colluders=1), hub.queue()
    hub.jobs.keep_state(started, open_job(hub.jobs, hub.jobs.get(started))[1])
    old = hub.jobs.get(default).hash
    hub.state("a", trusting="abcde", floor=2)
    assert [hub.revise(number) for number in (default, default, explicit, started)] == [True, *[False] * 3]
    assert (hub.jobs.get(default).spec.colluders, hub.jobs.get(default).spec.least_cohort) == (2, 4)
    freed = outcomes_for(hub.jobs, hub.service.sharing, "b", wire.SiloStatus(open_jobs=[old]))
    assert list(freed) == [wire.Outcome(job=old)]


@pytest.mark.parametrize("recorded", [True, False])
def test_the_coordinators_epsilons_cover_every_job_that_a_model_descends_from(hub, recorded):
    # All are queued before any finishes, so `latest` can only be resolved when each starts.
    numbers = [hub.queue(), *(hub.queue(epsilon=e, colluders=2, start_from="latest") for e in (2, 1))]
    for number in numbers:
        hub.finish(number)
    if not recorded:
        hub.home.database.run("UPDATE jobs SET ancestors_text = NULL")
    inherited, last = cost_of(4, 1e-6) + cost_of(2, 1e-6), hub.jobs.get(numbers[-1])
    whole = pytest.approx(epsilon_of(inherited + cost_of(1, 1e-6), 1e-6))
    for shown in views.released_run(hub.jobs, last).guarantee, views.job_view(hub.jobs, last).model:
        assert (shown.epsilon, shown.colluders) == (whole, 1)
    samples = [s for m in hub.metrics.registry.collect() if "job_epsilon" in m.name for s in m.samples]
    assert [(sample.value, sample.labels["c"]) for sample in samples] == [(whole, "1")] * 2
    [outcome] = hub.outcomes("a")
    assert (outcome.lineage.cost, outcome.lineage.colluders) == (pytest.approx(inherited), 1)
    assert views.job_view(hub.jobs, hub.jobs.get(numbers[0])).model.epsilon == pytest.approx(4)
    assert views.job_view(
        hub.jobs, hub.jobs.get(hub.finish(hub.queue(epsilon=1)))
    ).model.epsilon == pytest.approx(1)


def test_a_model_goes_only_to_silos_that_its_contributors_trust(hub):
    hub.state("ab", trusting="abcde")
    hub.state("c", trusting="abcd")
    parts = hub.jobs.part_digests(hub.finish(hub.queue()))
    hub.restart()
    shared = {digest for name, digest in parts.items() if not name.startswith(COORDINATOR_ONLY)}
    for name, trusted in ("a", True), ("d", True), ("e", False):
        assert bool(hub.outcomes(name)) == trusted
        assert {digest for digest in parts.values() if hub.can_fetch(name, digest)} == (
            shared if trusted else set()
        )
        assert hub.can_fetch(name, hub.jobs.get(1).public)
    for role in Role.VIEWER, Role.ADMIN:
        assert not any(hub.can_fetch("office", digest, role) for digest in parts.values())
    hub.enrol("a")
    assert not hub.outcomes("a"), "a new key under a contributor's name"


def test_a_job_leaves_out_a_silo_that_its_ancestors_contributors_do_not_trust(tmp_path):
    with Federation(tmp_path) as federation:
        federation.set_up("abcd", start=False)
        newcomer = federation.silo("d").identity_key.identity.fingerprint
        for name in "ab":
            joining.change_trust(federation.silo(name), [newcomer], remove=True)
        silos = {name: StandInSilo(federation.silo(name)) for name in "abcd"}
        try:
            for silo in silos.values():
                silo.start()
            first = federation.finish(federation.submit(*SHORT))
            assert {each.silo for each in first.attendance if each.steps} == set("abc")
            joining.change_trust(federation.silo("b"), [newcomer], remove=False)
            set_policy(federation.silo("a"), datasets=[])
            second = federation.submit(*SHORT, "--from=latest")
            why = "d: it is not trusted by a, whose releases are in the model"
            federation.wait_for_job(second, lambda job: why in job.why)
            assert not stored_job(federation.silo("d"), "poi")
            joining.change_trust(federation.silo("a"), [newcomer], remove=False)
            assert federation.finish(second).model.epsilon > first.model.epsilon
            wait_for(lambda: stored_job(federation.silo("d"), "poi"))
        finally:
            for silo in silos.values():
                silo.stopped.set()


def test_a_job_queued_before_the_silos_connect_runs_with_all_of_them(tmp_path):
    with Federation(tmp_path) as federation:
        federation.set_up("abcd", start=False)
        set_policy(federation.silo("d"), least_colluders=2)
        number = federation.submit(*SHORT)
        silos = [StandInSilo(federation.silo(name)) for name in "abcd"]
        try:
            for silo in silos:
                silo.start()
            job = federation.finish(number)
            assert (job.planned.colluders, [each.steps for each in job.attendance]) == (2, [job.steps] * 4)
            wait_for(lambda: not any(a.open for a in federation.silo("a").ledger.accounts().values()))
        finally:
            for silo in silos:
                silo.stopped.set()


@pytest.mark.parametrize("start_from", [1, "latest"])
def test_lineage_and_trust_hold_across_a_changed_catalogue(hub, tmp_path, start_from):
    hub.state("abc", trusting="abc")
    hub.state("de", trusting="abcde")
    hub.finish(hub.queue())
    file = tmp_path / "data/catalog.csv"
    header, _, *rows = file.read_text().splitlines()
    file.write_text("\n".join([header, *rows, "added" + rows[0][rows[0].index(",") :]]))
    hub.public = get_task("poi").pack_public(file)
    plan = hub.service.submissions.preview(JobRequest(task="poi", start_from=start_from), hub.public)
    assert plan.start == "from job 1: 39 of the catalogue's 40 places carry over"
    second = hub.finish(hub.queue(start_from=start_from), members="de")
    both = pytest.approx(epsilon_of(2 * cost_of(4, 1e-6), 1e-6))
    assert (plan.model.epsilon, views.job_view(hub.jobs, hub.jobs.get(second)).model.epsilon) == (both, both)
    assert hub.service.sharing.objectors("d", second) == set("abc")


def test_a_job_that_cannot_continue_the_latest_starts_afresh_and_says_why(hub):
    def preview(start_from):
        request = JobRequest(task="sales", settings={"frequency": "weekly"}, start_from=start_from)
        return hub.service.submissions.preview(request, b"")

    assert preview("latest").start == "afresh: no job on sales has finished"
    hub.finish(hub.service.submissions.queue(JobRequest(task="sales"), b"", by="test"))
    plan = preview("latest")
    assert plan.start.startswith("afresh: the latest job is 1, and it has another frequency")
    assert plan.model == plan.planned
    with pytest.raises(InputError, match="cannot start from job 1: it has another frequency"):
        preview(1)


def test_a_task_that_keeps_no_weights_starts_afresh_with_full_steps(hub, monkeypatch):
    monkeypatch.setattr(type(get_task("tabular")), "cannot_continue", Task.cannot_continue)
    settings = {"shared": [{"name": "age", "kind": "number"}]}
    request = JobRequest(task="tabular", settings=settings, start_from="latest")
    _, second = (hub.finish(hub.service.submissions.queue(request, b"", by="test")) for _ in range(2))
    assert not hub.jobs.ancestors(hub.jobs.get(second))
    assert hub.service.submissions.preview(request, b"").start.endswith("does not build on earlier jobs")
