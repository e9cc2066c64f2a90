"""What a job or schedule can afford, from what the silos state."""

import asyncio
import json
import math
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from federations import COORDINATOR, wait_for
from fedkg.engine.spec import JobRequest
from fedkg.errors import FedkgError, InputError, RefusedError
from fedkg.privacy.accounting import cost_of, epsilon_of
from fedkg.transport.client import enrolment_statement
from fedkg_coordinator.access import CALLER
from fedkg_coordinator.affordability import DAY, Allowance, Charge
from fedkg_coordinator.home import Home
from fedkg_coordinator.server import assemble
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_coordinator.states import JobState
from fedkg_coordinator.timetable import Timetable, span_end
from fedkg_crypto.certificates import Role, Subject, TlsKey
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import fedkg_pb2 as wire

MONTHLY, YEAR = "0 2 1 * *", 365 * DAY


def cost(epsilon):
    return cost_of(epsilon, 1e-6)


class Hub:
    def __init__(self, folder):
        self.service = assemble(Home.create(folder, CoordinatorSettings(address="localhost:1"))).service
        roster = self.service.roster
        for name in "abcd":
            key, request = IdentityKey.generate(), TlsKey().signing_request()
            invited = roster.invite(name, "silo", request, 60, by="test").subject
            roster.enrol(invited, request, key.identity.raw, key.sign(enrolment_statement(request)))

    def state(self, names, *, spent=(), per_job=4, per_year=8, cap=8, **fields):
        """`spent` has (days until it leaves the window, epsilon) for each job."""
        expiries = [wire.Expiry(time=time.time() + days * DAY, cost=cost(e)) for days, e in spent]
        limits = {
            "cost_per_job": cost(per_job),
            "cost_per_year": cost(per_year),
            "cost_cap": cost(cap),
            "cost_left": cost(per_year) - sum(each.cost for each in expiries),
        }
        dataset = wire.Dataset(task="sales", name="sales", expiries=expiries, **limits | fields)
        for name in names:
            self.service.mailboxes[name].status = wire.SiloStatus(datasets=[dataset])

    def submit(self, epsilon=None, period=None, **fields):
        request = JobRequest(task="sales", epsilon=epsilon or 4, period=period)
        message = wire.SubmitRequest(
            request=request.model_dump_json(),
            public=self.service.jobs.blobs.pass_through(b""),
            timezone="UTC",
            plan_epsilon="span" in fields and epsilon is None,
            **fields,
        )

        async def call():
            CALLER.set(Subject("owner", Role.ADMIN, ""))
            return await self.service.Submit(message, None)

        return asyncio.run(call())

    def schedules(self):
        return asyncio.run(self.service.ListSchedules(wire.Empty(), None)).schedules


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path / "hub")


@pytest.mark.parametrize(
    ("span", "silo", "each", "period"),
    [
        ("24m", {}, cost(8) / 24, None),
        ("2 years", {"cap": 100}, cost(8) / 13, None),
        ("2m", {}, cost(4), None),
        ("24m", {"spent": [(300, 4)]}, (cost(8) - cost(4)) / 24, None),
        ("24m", {"cap": 2, "period": "quarter"}, cost(2) / 3, "last-month"),
    ],
    ids=["lifetime cap", "yearly limit", "cap on a job", "after a first job", "periods"],
)
def test_a_plan_takes_the_largest_epsilon_that_every_limit_allows(hub, span, silo, each, period):
    hub.state("abcd", **silo)
    plan = hub.submit(cron=MONTHLY, span=span, period=period)
    assert 0.99 < plan.planned.epsilon / epsilon_of(each, 1e-6) <= 1 and not plan.notes
    [schedule] = hub.schedules()
    assert schedule.epsilon == pytest.approx(plan.planned.epsilon)
    assert schedule.budget == f"pays for all {plan.runs} runs"


def test_a_plan_suits_the_strictest_silo_unless_that_would_ruin_it(hub):
    hub.state("abc")
    hub.state("d", cap=6)
    plan = hub.submit(cron=MONTHLY, span="24m", dry_run=True)
    assert plan.planned.epsilon == pytest.approx(epsilon_of(cost(6) / 24, 1e-6), rel=0.01)
    hub.state("d", per_job=0.1)
    plan = hub.submit(cron=MONTHLY, span="24m", dry_run=True)
    assert plan.planned.epsilon > 1.3
    assert list(plan.notes) == ["d: the policy allows at most epsilon 0.1 for a job."]


def test_a_second_plan_leaves_room_for_the_first(hub):
    hub.state("abcd", cap=100)
    hub.submit(1, cron=MONTHLY, span="3y")
    hub.submit(cron="0 2 15 * *", span="1y")
    assert [each.budget for each in hub.schedules()] == ["pays for all 36 runs", "pays for all 12 runs"]


def test_with_an_epsilon_a_span_is_checked(hub):
    hub.state("abcd")
    with pytest.raises(RefusedError, match=r"pay for run 4, .* a, b, c, d: .* Epsilon 1\.88 would fit"):
        hub.submit(4, cron=MONTHLY, span="5y")
    assert not hub.schedules()
    [note] = hub.submit(1.88, cron=MONTHLY, span="5y").notes
    assert "too little budget left for run 14" in note


def test_a_schedule_without_a_span_follows_the_rolling_window(hub):
    hub.state("abcd")
    assert "has no room for run 4 until" in hub.submit(4, cron=MONTHLY).notes[0]
    assert hub.schedules()[0].budget.startswith("pays for 3 runs on time, but not for the one on 20")
    hub.service.schedules.remove(1, by="test")
    hub.submit(1.88, cron=MONTHLY)
    assert hub.schedules()[0].budget == "pays for the next 600 runs"


def test_a_job_that_no_cohort_can_pay_for_is_refused_with_a_time_that_works(hub):
    hub.state("abc")
    hub.state("d", spent=[(40, 4), (50, 4), (60, 4)])
    assert hub.submit(dry_run=True).notes[0].startswith("d: the yearly limit has no room for it until")
    hub.state("c", spent=[(10, 4), (20, 4), (30, 4)])
    with pytest.raises(
        RefusedError, match=r"no cohort of 3 silos can pay for this job\. c: .* d: "
    ) as refusal:
        hub.submit()
    assert not hub.service.jobs.in_states(JobState)
    start = datetime.fromisoformat(str(refusal.value).split("--at ")[1].rstrip(".")).timestamp()
    assert start == pytest.approx(time.time() + 10 * DAY, abs=120)
    assert hub.submit(not_before=start).number == 1
    with pytest.raises(RefusedError):
        hub.submit(not_before=start)


def test_a_cancelled_job_makes_room_before_the_silos_have_heard_of_it(hub):
    hub.state("abcd", per_year=4)
    job = hub.service.jobs.get(hub.submit().number)
    hub.state("abcd", per_year=4, cost_left=cost(4) - job.spec.cost)
    for name in "abcd":
        hub.service.mailboxes[name].status.open_jobs.append(job.hash)
    with pytest.raises(RefusedError):
        hub.submit()
    hub.service.jobs.move(job.number, JobState.CANCELLED)
    assert hub.submit().number == 2


@pytest.mark.parametrize("figure", [math.nan, math.inf, -1e300])
def test_silos_that_state_nothing_usable_neither_block_nor_shape_a_plan(hub, figure):
    hub.state("cd", cost_left=figure)
    hub.state("a")
    assert hub.submit(dry_run=True).planned.epsilon == pytest.approx(4)
    with pytest.raises(InputError, match="1 have connected; wait for them, or give --epsilon"):
        hub.submit(cron=MONTHLY, span="1y")


def test_a_schedule_ends_after_its_span(hub):
    hub.state("abcd")
    plan, jobs = hub.submit(cron=MONTHLY, span="3m"), hub.service.jobs
    for day in range(200):
        hub.service.schedules.queue_due(time.time() + day * DAY)
        for job in jobs.in_states([JobState.QUEUED]):
            jobs.move(job.number, JobState.CANCELLED)
    assert len(jobs.in_states(JobState)) == plan.runs == 3 and not hub.schedules()


@pytest.mark.parametrize(
    ("span", "end"),
    [("1m", "2028-02-29"), ("13 Months", "2029-02-28"), ("2y", "2030-01-31"), ("2w", "2028-02-14")],
)
def test_spans_follow_the_calendar(span, end):
    start = datetime(2028, 1, 31, tzinfo=UTC).timestamp()
    assert datetime.fromtimestamp(span_end(span, "UTC", start), UTC).date().isoformat() == end


@pytest.mark.parametrize(
    ("cron", "span"),
    [
        (MONTHLY, "24"),
        (MONTHLY, "0m"),
        (MONTHLY, "99999y"),
        ("* * * * *", "1y"),
        ("", "1y"),
        (MONTHLY, "5min"),
    ],
)
def test_a_bad_span_is_refused(hub, cron, span):
    with pytest.raises(InputError):
        hub.submit(1, cron=cron, span=span)


@given(
    st.sampled_from([MONTHLY, "0 2 * * mon", "0 0 1 1 *", "0 0 1,2,3 6 *"]),
    st.integers(1, 6),
    st.lists(st.tuples(st.integers(1, 365), st.floats(0.01, 0.2)), max_size=4),
    st.floats(1, 30),
)
def test_by_an_independent_count_a_plan_passes_no_limit(cron, years, record, cap):
    times = Timetable.repeating(cron, "UTC", 0, years * YEAR).times
    charges = [Charge(0, days * DAY, each) for days, each in record]
    allowance = Allowance(per_job=0.7, per_year=1, cap=cap, charges=charges)
    each = allowance.largest_cost(times, [None] * len(times))
    assert 0 < each <= 0.7 and each * len(times) <= cap * (1 + 1e-9)
    for now in times:
        # Each job takes twenty hours, and counts for 365 days from its end.
        running = sum(each for start in times if start <= now < start + 20 * 3600 + YEAR)
        assert running + sum(charge.cost for charge in charges if charge.end > now) <= 1 + 1e-9


def test_the_command_plans_from_real_silos(federation):
    federation.set_up("abc", policy=["epsilon_per_year=8"])
    words = "submit", "poi", "--catalog", federation.data / "catalog.csv", "--set=stgan=false"
    wait_for(
        lambda: len(json.loads(federation.admin(*words, "--dry-run", "--json"))["budgets"]) == 3, pause=1
    )
    said = federation.admin(*words, "--cron", MONTHLY, "--for", "24m")
    assert "Queued schedule 1: epsilon 1.88" in said and "each of 24 runs" in said
    assert "starts afresh: no job on poi has finished" in said
    [schedule] = federation.listed(COORDINATOR, "admin", "schedule")
    assert schedule["budget"] == "pays for all 24 runs" and schedule["ends"] > schedule["next_run"]
    with pytest.raises(FedkgError, match="a, b, c: the policy allows at most epsilon 4") as refusal:
        federation.admin(*words, "--epsilon=5")
    assert refusal.value.exit_code == 3
