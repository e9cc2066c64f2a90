"""The rules for phases, lost budget, deadlines and the ready phase, without processes."""

import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedkg.engine.spec import JobRequest
from fedkg.transport.messages import params_to_wire
from fedkg_coordinator import clock, mailbox
from fedkg_coordinator.cohort_states import TRANSITIONS, Event, Phase
from fedkg_coordinator.losses import lost_share, must_pause
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import erasure, participation
from stand_ins import StandInCoordinator

ACCEPTED = {"accepted": wire.Accepted(), "session": b""}


def test_new_keys_lead_to_no_release_without_the_ready_phase():
    reached = {Phase.FORMED, Phase.DISSOLVED}
    # Members are unchanged only if a cohort was between steps, which a dissolved one was not.
    detours = Event.ALL_READY, Event.MEMBERS_UNCHANGED
    for _ in Phase:
        reached |= {to for (at, event), to in TRANSITIONS.items() if at in reached and event not in detours}
    assert reached == set(Phase) - {Phase.READY, Phase.RELEASING, Phase.BETWEEN_STEPS}


@pytest.mark.promises
@given(st.integers(1, 30), st.integers(1, 4), st.floats(0.05, 1), st.randoms())
def test_whichever_steps_are_lost_a_job_pauses_within_a_tenth(rounds, groups, loss_rate, rng):
    request = JobRequest(task="poi", groups=groups, settings={"rounds": rounds})
    spec, lost = request.fix(number=1, cost=0.7, public=b"", roster_size=3), []
    for step in spec.steps:
        if rng.random() < loss_rate:
            lost.append(step.index)
            share = lost_share(spec, lost)
            assert share <= 0.1 + 1e-9
            if must_pause(spec, share, step.index + 1):
                assert len(lost) > 1
                lost = []


def test_a_blocked_event_loop_uses_up_no_deadline(monkeypatch):
    monkeypatch.setattr(clock, "_MAX_GAP_S", 0.01)

    async def block_then_answer():
        box = mailbox.Mailbox(clock.RunningClock())
        asking = asyncio.create_task(box.ask(wire.Instruction(), "accepted", 0.3))
        ticket = (await box.next_instruction(5)).ticket
        time.sleep(0.6)
        await asyncio.sleep(0.3)
        box.take(wire.Report(ticket=ticket, **ACCEPTED))
        return await asking

    assert asyncio.run(block_then_answer()).HasField("accepted")


def test_the_work_limit_doubles_only_for_a_silo_that_did_answer_in_the_end(monkeypatch):
    monkeypatch.setattr(mailbox, "TICK_S", 0)

    class Steps(clock.RunningClock):
        reading = 0

        def now(self):
            return self.reading

    async def overrun(box, time_of):
        asking, began = asyncio.create_task(box.ask(wire.Instruction(), "accepted", 10)), time_of.reading
        ticket = (await box.next_instruction(5)).ticket
        while not asking.done():
            time_of.reading += 1
            box.heartbeat()
            await asyncio.sleep(0)
        assert isinstance(asking.exception(), mailbox.Stalled) and box.stalled
        return ticket, round((time_of.reading - began) / 300)

    async def limits():
        box = mailbox.Mailbox(time_of := Steps())
        _, first = await overrun(box, time_of)
        box.take(wire.Report())
        ticket, second = await overrun(box, time_of)
        box.take(wire.Report(ticket=ticket, **ACCEPTED))
        return first, second, (await overrun(box, time_of))[1]

    assert asyncio.run(limits()) == (1, 1, 2)


@pytest.fixture
def hub(tmp_path):
    hub = StandInCoordinator(tmp_path)
    hub.form()
    return hub


@pytest.fixture
def made(monkeypatch):
    """The step of each release that was worked out."""
    steps, make_release = [], participation.make_release

    def counted(request, *others):
        steps.append(request.step.index)
        return make_release(request, *others)

    monkeypatch.setattr(participation, "make_release", counted)
    return steps


def prepare(hub, name, index):
    step = wire.Step(job=hub.hash, params=params_to_wire(hub.params(index)), model=hub.model())
    assert hub.ask(name, prepare=step) == wire.Report(accepted=wire.Accepted())


@pytest.mark.promises
def test_getting_ready_does_the_work_once_and_neither_sends_nor_costs_anything(hub, made):
    for name in "ab":
        prepare(hub, name, 0)
    assert made == [0, 0] and hub.homes["a"].ledger.open_account(hub.hash).releases == 0
    hub.total(0, [hub.step(name, 0) for name in "abc"])
    assert made == [0, 0, 0] and hub.homes["a"].ledger.open_account(hub.hash).releases == 1


@pytest.mark.promises
def test_a_prepared_release_is_dropped_for_new_keys_another_step_or_a_forgotten_user(hub, made):
    prepare(hub, "a", 0)
    hub.form()
    hub.total(0, [hub.step(name, 0) for name in "abc"])
    prepare(hub, "a", 1)
    hub.total(2, [hub.step(name, 2) for name in "abc"])
    prepare(hub, "a", 3)
    erasure.forget(hub.homes["a"], None, ["a-user-0"])
    assert hub.step("a", 3).HasField("release") and made.count(3) == 2


@pytest.mark.promises
def test_a_coordinator_cannot_time_a_silo_over_and_over_for_free(hub, made):
    for index in range(1, 10):
        prepare(hub, "a", index)
    assert made == [1, 2, 3]
    for index in range(1, 10):
        # Only the first of these is paid for.
        hub.step("a", 0)
        prepare(hub, "a", index)
    assert made == [1, 2, 3, 0, 1, 2, 3]


def test_a_silo_that_has_stopped_is_not_waited_for_even_if_an_earlier_call_arrives_late():
    async def run():
        boxes = mailbox.Mailboxes(lambda *_: [], wait_s=0)
        await boxes.exchange("a", wire.Report(session=b"first", leaving=True))
        await boxes.exchange("a", wire.Report(session=b"first"))
        with pytest.raises(mailbox.Absence, match="not connected"):
            await asyncio.wait_for(boxes["a"].ask(wire.Instruction(), "accepted", 3600), 10)
        await boxes.exchange("a", wire.Report(session=b"second"))
        assert boxes["a"].connected

    asyncio.run(run())
