"""Schedules, pruning and the state machine, on a real store with no server."""

import time
from datetime import UTC, datetime
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest

from federations import write_town
from fedkg.engine.spec import JobRequest
from fedkg.errors import InputError, StateError
from fedkg.task.registry import get_task
from fedkg_coordinator.blobs import Blobs
from fedkg_coordinator.home import Home
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.mailbox import Mailboxes
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.schedules import Schedules
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_coordinator.states import JobState
from fedkg_coordinator.submissions import Submissions
from fedkg_coordinator.timetable import first_run, runs
from fedkg_coordinator.training import open_job
from fedkg_silo.policy import Policy

REQUEST, DAY = JobRequest(task="poi"), 86_400


class Store:
    def __init__(self, folder):
        self.home = Home.create(folder / "hub", CoordinatorSettings(address="localhost:1", keep_models=1))
        self.jobs = Jobs(self.home, Blobs(self.home.database))
        self.submissions = Submissions(self.jobs, Roster(self.home), Mailboxes(lambda *_: [], wait_s=1))
        self.schedules = Schedules(self.home, self.jobs, self.submissions)
        self.public = get_task("poi").pack_public(write_town(folder / "data", []) / "catalog.csv")

    def ended(self, state):
        number = self.submissions.queue(REQUEST, self.public, by="test")
        self.jobs.keep_state(number, open_job(self.jobs, self.jobs.get(number))[1])
        assert self.jobs.move(number, state)
        return number


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def test_missed_runs_become_one_and_runs_never_pile_up(store):
    store.schedules.add(REQUEST, store.public, "0 2 * * *", "Europe/Paris", by="test")
    now = time.time()
    store.schedules.queue_due(now)
    assert store.jobs.in_states(JobState) == []
    store.schedules.queue_due(now + 10 * DAY)
    store.schedules.queue_due(now + 20 * DAY)
    [job] = store.jobs.in_states(JobState)
    store.jobs.move(job.number, JobState.FINISHED)
    store.schedules.queue_due(now + 20 * DAY)
    assert len(store.jobs.in_states(JobState)) == 1
    store.schedules.queue_due(now + 22 * DAY)
    assert [job.schedule for job in store.jobs.in_states(JobState)] == [1, 1]


@pytest.mark.parametrize(("month", "hour"), [(1, 11), (7, 10)])
def test_cron_keeps_local_time_across_daylight_saving(month, hour):
    after = datetime(2030, month, 1, tzinfo=UTC).timestamp()
    assert first_run("0 12 * * *", "Europe/Paris", after) == after + hour * 3600


@pytest.mark.parametrize(
    "zone", ["Europe/Paris", "America/New_York", "America/Santiago", "Australia/Lord_Howe", "Pacific/Chatham"]
)
@pytest.mark.promises
def test_a_schedule_never_yields_a_time_at_or_before_now(zone):
    start = int(datetime(2027, 1, 1, tzinfo=UTC).timestamp())
    hours = range(start, start + 365 * DAY, 3600)
    offsets = [(hour, datetime.fromtimestamp(hour, ZoneInfo(zone)).utcoffset()) for hour in hours]
    changes = [hour for (_, before), (hour, after) in pairwise(offsets) if before != after]
    assert len(changes) == 2
    for now in (change + shift for change in changes for shift in range(-7200, 7200, 300)):
        for cron in "30 2 * * *", "45 1 * * *", "30 23 * * *", "0,50 0-3 * * *", "*/10 * * * *":
            times = [now, *(run.timestamp() for run in islice(runs(cron, zone, now), 3))]
            assert all(0 < later - earlier <= 25 * 3600 for earlier, later in pairwise(times)), (cron, now)


@pytest.mark.parametrize(("cron", "zone"), [("often", "UTC"), ("0 0 30 2 *", "UTC"), ("* * * * *", "../etc")])
def test_a_bad_schedule_is_refused(cron, zone):
    with pytest.raises(InputError):
        first_run(cron, zone, 0)


@pytest.mark.parametrize("end", [JobState.FINISHED, JobState.CANCELLED, JobState.FAILED])
def test_an_ended_job_never_moves_again(store, end):
    number = store.ended(end)
    assert not any(store.jobs.move(number, state) for state in JobState)


def test_old_models_are_pruned_but_never_a_data_sets_latest(store):
    numbers = [
        store.ended(state)
        for state in (JobState.FINISHED, JobState.FINISHED, JobState.CANCELLED, JobState.CANCELLED)
    ]
    assert [bool(store.jobs.part_digests(number)) for number in numbers] == [False, True, False, True]
    with pytest.raises(InputError, match="pruned"):
        store.submissions.fix(JobRequest(task="poi", start_from=numbers[0]), store.public)


def test_setting_up_again_never_replaces_the_authority(store):
    with pytest.raises(StateError, match="never replaced"):
        Home.create(store.home.folder, store.home.settings)
    assert Home(store.home.folder).authority.certificate.pem == store.home.authority.certificate.pem
    assert {path.stat().st_mode & 0o077 for path in [store.home.folder, *store.home.folder.iterdir()]} == {0}


@pytest.mark.parametrize(("silos", "colluders"), [(0, 1), (5, 1), (6, 2), (10, 3)])
@pytest.mark.promises
def test_c_is_a_third_of_the_roster(silos, colluders):
    spec = REQUEST.fix(number=1, cost=1, public=b"", roster_size=silos)
    assert (spec.colluders, spec.least_cohort) == (colluders, colluders + 2)


@pytest.mark.parametrize(("hour", "is_open"), [(12, False), (13, True), (20, True), (21, False)])
def test_hours_may_span_midnight_in_the_silos_zone(tmp_path, hour, is_open):
    (tmp_path / "policy.toml").write_text(Policy(hours=["22:00-06:00"], timezone="Asia/Tokyo").to_toml())
    assert (
        Policy.from_file(tmp_path / "policy.toml").is_open(datetime(2030, 1, 1, hour, tzinfo=UTC)) == is_open
    )
