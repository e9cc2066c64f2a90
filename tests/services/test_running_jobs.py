"""A real coordinator with four stand-in silos, one of which may misbehave."""

import json
import time
from datetime import timedelta

import pytest

from federations import wait_for
from fedkg.engine.spec import JobRequest
from fedkg.errors import FedkgError, InputError
from fedkg.task.registry import get_task
from fedkg.transport.pieces import make_piece
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator import admin
from fedkg_coordinator.home import Home
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import joining
from stand_ins import StandInSilo, set_policy, settle_in


@pytest.fixture(scope="module")
def running_silos(hub_process, owner):
    homes = {
        name: joining.join(
            hub_process.home(name) / "silo",
            admin.invite(owner, name, "silo", timedelta(hours=1)),
            {"epsilon_total": 100},
        )
        for name in "abcd"
    }
    settle_in(homes, hub_process.data)
    silos = {name: StandInSilo(home) for name, home in homes.items()}
    for silo in silos.values():
        silo.start()
    yield silos
    for name, silo in silos.items():
        silo.stopped.set()
        owner.call(owner.stub.SetStanding, wire.StandingRequest(name=name))
    for silo in silos.values():
        silo.join()


@pytest.fixture
def silos(running_silos):
    yield running_silos
    for silo in running_silos.values():
        silo.tamper = lambda instruction, report: report


@pytest.fixture
def submit(hub_process, owner):
    public = get_task("poi").pack_public(hub_process.data / "catalog.csv")

    def submit(not_before=0, steps=3, **choices):
        request = JobRequest(task="poi", settings={"stgan": False, "rounds": 4, "steps": steps}, **choices)
        message = wire.SubmitRequest(
            request=request.model_dump_json(), public=owner.upload(public), not_before=not_before
        )
        return owner.call(owner.stub.Submit, message).number

    return submit


def steer(owner, number, action):
    return owner.call(owner.stub.Steer, wire.SteerRequest(number=number, action=action))


def finish_resuming(hub, owner, number):
    """Resumes the job whenever it pauses itself, which it must do before it has lost another tenth."""
    lost = 0
    while True:
        job = hub.wait_for_job(number, lambda job: job.state in ("paused", "finished"))
        assert job.lost_share - lost <= 0.1 + 1e-9
        if job.state == "finished":
            return job
        lost = job.lost_share
        steer(owner, number, "resume")


def attendance(job):
    return {each.silo: each for each in job.attendance}


def releases(change):
    def tamper(instruction, report):
        if report.HasField("release"):
            change(report)
        return report

    return tamper


def replaced(data):
    return releases(
        lambda report: report.release.CopyFrom(make_piece(new := data(report.release.data), 0, len(new)))
    )


def in_anothers_name(instruction, report):
    if report.HasField("offer"):
        report.offer.identity = next(
            raw for raw in instruction.proposal.members if raw != report.offer.identity
        )
    return report


def claiming_all_steps(instruction, report):
    if instruction.HasField("job_offer"):
        report.accepted.next_step = 100
    return report


@pytest.mark.promises
@pytest.mark.parametrize(
    ("tamper", "why", "most_lost"),
    [
        (replaced(lambda data: data[8:]), "wrong length", 2),
        (releases(lambda report: setattr(report.release, "offset", 8)), "out of place", 2),
        (releases(lambda report: report.accepted.SetInParent()), "wrong kind", 2),
        (releases(lambda report: time.sleep(4)), "missed the deadline", 2),
        (replaced(lambda data: bytes(len(data))), "masks did not cancel", 4),
        (in_anothers_name, "another's name", 0),
        (claiming_all_steps, "never asked for", 0),
    ],
    ids=["wrong length", "wrong place", "wrong kind", "stalls", "garbage", "another's name", "false steps"],
)
def test_a_misbehaving_silo_is_named_and_the_others_finish(
    hub_process, owner, silos, submit, tamper, why, most_lost
):
    silos["c"].tamper = tamper
    # The plan ends before the silo's second backoff does.
    job = finish_resuming(hub_process, owner, submit(steps=1, deadline_s=3 if "deadline" in why else 60))
    assert job.steps_lost <= most_lost
    cohorts = [
        entry.fields for entry in Home(hub_process.home(COORDINATOR) / "coordinator").journal.entries()
    ]
    assert any(
        why in entry["absent"].get("c", "")
        for entry in cohorts
        if "absent" in entry and entry["job"] == job.number
    )
    assert [attendance(job)[name].steps for name in "abcd"] == [
        done := job.steps - job.steps_lost,
        done,
        0,
        done,
    ]


@pytest.mark.promises
def test_a_fault_that_repeats_pauses_the_job_before_it_wastes_the_plan(hub_process, owner, silos, submit):
    garbage = replaced(lambda data: bytes(len(data)))
    silos["c"].tamper = lambda instruction, report: (
        garbage(instruction, report) if instruction.step.params.step > 16 else report
    )
    job = hub_process.wait_for_job(submit(least_cohort=4, steps=50), lambda job: job.state == "paused")
    assert "did not cancel" in job.why and (job.steps_done, job.steps_lost) == (23, 6)
    steer(owner, job.number, "cancel")


@pytest.mark.promises
def test_a_job_pauses_before_it_has_lost_over_a_tenth_and_says_what_it_lost(
    hub_process, owner, silos, submit, tmp_path
):
    short = replaced(lambda data: data[8:])
    silos["c"].tamper = lambda instruction, report: (
        short(instruction, report) if instruction.step.params.step % 2 else report
    )
    number, lost = submit(least_cohort=4, steps=10), 0
    for _ in range(2):
        job = hub_process.wait_for_job(number, lambda job: job.state == "paused")
        assert 0.05 < job.lost_share - lost <= 0.1 + 1e-9 and "c: it sent a malformed release" in job.why
        if lost:
            silos["c"].tamper = lambda instruction, report: report
        lost = job.lost_share
        steer(owner, number, "resume")
    assert hub_process.finish(number).lost_share == lost
    share = f"{lost:.1%} of the budget"
    assert f"{job.steps_lost} ({share})" in hub_process.admin("jobs")
    assert (
        f"lost {job.steps_lost} ({share})"
        in hub_process.spawn(COORDINATOR, ["admin", "watch", number]).communicate()[1]
    )
    hub_process.admin("report", number, "--out", tmp_path / "report.html")
    assert f"{job.steps_lost} were lost, with {share}" in (tmp_path / "report.html").read_text()


@pytest.mark.promises
def test_below_the_least_cohort_a_job_waits_spends_nothing_and_lets_others_pass(hub_process, silos, submit):
    home = silos["a"].home
    set_policy(home, approve_jobs=True)
    spent = silos["b"].home.ledger.spent("poi")
    waiting = hub_process.wait_for_job(submit(least_cohort=4), lambda job: job.state == "waiting")
    assert "a: its operator has not approved the job" in hub_process.admin("jobs")
    assert (waiting.steps_done, waiting.epsilon_spent, silos["b"].home.ledger.spent("poi")) == (0, 0, spent)
    assert attendance(hub_process.finish(submit()))["a"].steps == 0
    [offer] = [
        offer for offer in hub_process.listed("a", "silo", "approve") if offer["job"] == waiting.number
    ]
    hub_process.run("a", "silo", "approve", offer["id"])
    assert attendance(hub_process.finish(waiting.number))["a"].steps == waiting.steps
    set_policy(home, approve_jobs=False)


def test_a_silo_joins_a_running_job_once_it_is_trusted(hub_process, silos, submit):
    newcomer = [silos["d"].home.identity_key.identity.fingerprint]
    joining.change_trust(silos["a"].home, newcomer, remove=True)
    joining.change_trust(silos["b"].home, newcomer, remove=True)

    def trust_half_way(instruction, report):
        if instruction.step.params.step == 8:
            for name in "ab":
                joining.change_trust(silos[name].home, newcomer, remove=False)
        return report

    silos["c"].tamper = trust_half_way
    job = hub_process.finish(submit())
    late = attendance(job)["d"]
    assert job.steps_lost == 0 and 0 < late.steps < job.steps - 8
    # If the cohort is reconsidered once a and b have released, the reason goes on to say so.
    assert late.absence.removesuffix(", whose releases are in the model") == "it is not trusted by a, b"


def test_pause_resume_and_cancel_act_at_a_steps_boundary(hub_process, owner, silos, submit):
    ledger, numbers = silos["a"].home.ledger, []

    def steer_mid_step(instruction, report):
        if action := {2: "pause", 5: "cancel"}.get(instruction.step.params.step):
            steer(owner, wait_for(lambda: numbers)[0], action)
        return report

    silos["a"].tamper = steer_mid_step
    numbers.append(number := submit())
    hub_process.wait_for_job(number, lambda job: (job.state, job.steps_done) == ("paused", 3))
    hub_process.admin("resume", number)
    job = hub_process.wait_for_job(number, lambda job: (job.state, job.steps_done) == ("cancelled", 6))
    account = wait_for(
        lambda: next((a for a in ledger.accounts().values() if a.number == number and not a.open), 0)
    )
    assert (job.steps_lost, account.releases) == (0, 6) and account.committed < account.reserved
    with pytest.raises(InputError, match="it is cancelled"):
        steer(owner, number, "resume")
    with pytest.raises(FedkgError, match="cancelled") as failure:
        hub_process.admin("watch", number)
    assert failure.value.exit_code == 6


def test_a_job_starts_at_its_time_from_an_earlier_jobs_model(hub_process, silos, submit, tmp_path):
    first, models = hub_process.finish(submit()).number, {}

    def note_first_model(instruction, report):
        if instruction.HasField("step"):
            models.setdefault(instruction.step.job, dict(instruction.step.model.parts))
        return report

    silos["a"].tamper = note_first_model
    later = submit(start_from=first, not_before=time.time() + 2)
    assert hub_process.job(later).why.startswith("until 2")
    hub_process.finish(later)
    hub_process.finish(submit())
    continued, fresh = models.values()
    assert continued != fresh
    with pytest.raises(InputError, match="no job 999"):
        submit(start_from=999)
    hub_process.admin("report", later, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "holds only what the silos released" in page and "-user-" not in page


def test_a_dry_run_shows_the_plan_and_a_schedule_says_what_is_paid_for(hub_process, silos):
    words, before = (
        ("submit", "poi", "--catalog", hub_process.data / "catalog.csv"),
        hub_process.admin("jobs", "--json"),
    )
    plan = json.loads(hub_process.admin(*words, "--dry-run", "--json"))
    assert plan["planned"]["epsilon"] == pytest.approx(4) and len(plan["budgets"]) == 4
    assert sum(stage["budget_share"] for stage in plan["stages"]) == pytest.approx(1)
    assert "noise multiplier" in hub_process.admin(*words, "--dry-run")
    hub_process.admin(*words, "--cron", "0 2 1 1 *", "--zone", "Asia/Tokyo")
    [schedule] = hub_process.listed(COORDINATOR, "admin", "schedule")
    assert schedule["next_run"].endswith("-12-31T17:00:00Z")
    assert schedule["budget"].startswith("pays for the next 50 runs")
    assert json.loads(hub_process.admin("schedule", "--remove", schedule["number"], "--json")) == []
    assert hub_process.admin("jobs", "--json") == before


def test_both_audit_logs_verify_and_hold_their_earlier_heads(hub_process, silos, submit):
    heads = {
        side: hub_process.run(name, side, "audit").strip()
        for name, side in [("a", "silo"), (COORDINATOR, "admin")]
    }
    job = hub_process.finish(submit())
    entries = map(
        json.loads, hub_process.run("a", "silo", "audit", "--json", "--expect", heads["silo"]).splitlines()
    )
    released = [entry for entry in entries if entry["event"] == "release"][-job.steps :]
    assert [entry["step"] for entry in released] == list(range(job.steps))
    assert {"job", "bytes", "digest", "cost"} < released[0].keys()
    assert hub_process.admin("audit", "--expect", heads["admin"]).strip() != heads["admin"]
    with pytest.raises(FedkgError, match="cut or replaced"):
        hub_process.admin("audit", "--expect", heads["silo"])
