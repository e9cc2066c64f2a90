"""Silos only dial out, so each has a mailbox here. An instruction stays in it until it is answered.

An answer has two limits. The deadline runs from the silo's last sign of life, and finds one that is dead.
The work limit runs from the question, and finds one that is alive but will never finish. Signs of life hold
no figure, so only time can tell such a silo from a large one: the limit is generous, and doubles for a silo
that overran it and then did answer.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from fedkg.errors import InputError, RefusedError
from fedkg.service import logs
from fedkg.transport.options import HEARTBEAT_S, POLL_S
from fedkg.transport.reasons import reason_in_words
from fedkg_coordinator.clock import RunningClock
from fedkg_proto import fedkg_pb2 as wire

WORK_LIMIT_DEADLINES = 30
"""An hour by default. A silo with a million users needs minutes for its slowest answer."""
TICK_S = 0.25
# A silo is between calls for a moment after each one.
_BETWEEN_CALLS_S = 3 * HEARTBEAT_S
# Old, new, old, new, old: one late call from an ended session is not enough.
_TURNS = 5


class Absence(Exception):
    """Why a silo is not in a cohort. It is `at_fault` if it is likely to do the same again."""

    def __init__(self, why: str, *, at_fault: bool) -> None:
        super().__init__(why)
        self.at_fault = at_fault


class Declined(Absence):
    def __init__(self, reason: wire.Reason.ValueType) -> None:
        passing = wire.NO_COHORT, wire.OUTSIDE_HOURS, wire.RECORD_BEHIND
        super().__init__(reason_in_words(reason), at_fault=reason not in passing)


class Silent(Absence):
    """It gave no sign of life, and did not say that it was leaving."""


class Stalled(Absence):
    def __init__(self) -> None:
        super().__init__("it sends signs of life, but did not answer within the work limit", at_fault=True)


@dataclass
class _Pending:
    instruction: wire.Instruction
    answer: asyncio.Future[wire.Report] | None
    """None for the news of a job's end, for which nobody waits."""
    asked_at: float
    deadline_s: float
    delivered: bool = False
    take_piece: Callable[[wire.Piece], None] | None = None


@dataclass
class Mailbox:
    _clock: RunningClock
    status: wire.SiloStatus = field(default_factory=wire.SiloStatus)
    session: bytes = b""
    told: set[bytes] = field(default_factory=set)
    """The ended jobs whose news this session has answered."""
    gone: bool = False
    stopped_session: bytes | None = None
    """The session that last reported `leaving`. An earlier call of its own may still arrive."""
    second_copy: bytes = b""
    """The session of an agent that was started while another with the same name was running."""
    _turns: deque[bytes] = field(default_factory=lambda: deque(maxlen=_TURNS))
    _seen: float = -_BETWEEN_CALLS_S
    _last_heartbeat: float = -_BETWEEN_CALLS_S
    _overrun_ticket: int = 0
    _work_limit_factor: int = 1
    _pending: dict[int, _Pending] = field(default_factory=dict)
    _call: asyncio.Event | None = None

    @property
    def connected(self) -> bool:
        working = any(pending.answer and pending.delivered for pending in list(self._pending.values()))
        recent = self.silent_s < _BETWEEN_CALLS_S
        return not self.gone and (self._call is not None or working or recent)

    @property
    def silent_s(self) -> float:
        return self._clock.now() - self._seen

    @property
    def stalled(self) -> bool:
        """It overran the work limit, and has not come back for another instruction."""
        return bool(self._overrun_ticket)

    @property
    def awaited(self) -> bool:
        return any(pending.answer for pending in self._pending.values())

    def post(
        self,
        instruction: wire.Instruction,
        answer: asyncio.Future[wire.Report] | None = None,
        deadline_s: float = 0,
    ) -> int:
        ticket = secrets.randbits(63) + 1
        pending = _Pending(wire.Instruction(ticket=ticket), answer, self._clock.tick(), deadline_s)
        pending.instruction.MergeFrom(instruction)
        self._pending[ticket] = pending
        if self._call:
            self._call.set()
        return ticket

    def tell(self, outcomes: Mapping[bytes, wire.Outcome]) -> None:
        """These take the place of any news still in the mailbox, so that it cannot grow."""
        self.told &= outcomes.keys()
        self._pending = {ticket: pending for ticket, pending in self._pending.items() if pending.answer}
        for job, outcome in outcomes.items():
            if job not in self.told:
                self.post(wire.Instruction(outcome=outcome))

    async def ask(
        self,
        instruction: wire.Instruction,
        expected: str,
        deadline_s: float,
        take_piece: Callable[[wire.Piece], None] | None = None,
    ) -> wire.Report:
        """Raises `Absence` unless the `expected` kind of answer comes within both limits."""
        if self.gone:
            raise Absence("it is not connected", at_fault=False)
        answer: asyncio.Future[wire.Report] = asyncio.get_running_loop().create_future()
        ticket = self.post(instruction, answer, deadline_s)
        pending = self._pending[ticket]
        pending.take_piece = take_piece
        try:
            while not answer.done():
                now = self._clock.tick()
                if now >= self._deadline(pending):
                    there = self.connected
                    raise Silent("it missed the deadline" if there else "it is not connected", at_fault=there)
                if now >= self._work_limit(pending):
                    self._overrun_ticket = ticket
                    raise Stalled
                await asyncio.wait([answer], timeout=TICK_S)
        finally:
            self._pending.pop(ticket, None)
        report = answer.result()
        if report.HasField("refused"):
            raise Declined(report.refused)
        if report.WhichOneof("answer") != expected:
            raise Absence("it sent an answer of the wrong kind", at_fault=True)
        return report

    def _deadline(self, pending: _Pending) -> float:
        return max(pending.asked_at, self._last_heartbeat) + pending.deadline_s

    def _work_limit(self, pending: _Pending) -> float:
        return pending.asked_at + pending.deadline_s * WORK_LIMIT_DEADLINES * self._work_limit_factor

    def waits(self, name: str) -> Iterator[wire.Wait]:
        now = self._clock.now()
        working = now - self._last_heartbeat < _BETWEEN_CALLS_S
        for pending in self._pending.values():
            if pending.answer and (waited := now - pending.asked_at) >= _BETWEEN_CALLS_S:
                end = self._work_limit(pending) if working else self._deadline(pending)
                yield wire.Wait(
                    silo=name, working=working, waited_s=int(waited), left_s=int(max(end - now, 0))
                )

    def heartbeat(self) -> None:
        """It counts for any question, because the silo may still be working on one that was withdrawn."""
        self._seen = self._last_heartbeat = self._clock.now()

    def deliver(self, delivery: wire.Delivery) -> None:
        """A piece of the answer to a question that is still open."""
        pending = self._pending.get(delivery.ticket)
        if pending is None or pending.take_piece is None:
            raise InputError("no release is awaited under that ticket")
        pending.take_piece(delivery.piece)

    def is_second_copy(self, session: bytes) -> bool:
        """A session that was replaced never comes back, so two that take turns are two live agents."""
        if session == self.second_copy:
            return bool(session)
        if not self._turns or session != self._turns[-1]:
            self._turns.append(session)
            if len(self._turns) == _TURNS and len(set(self._turns)) == 2:
                self.second_copy = self._turns[-2]
                self._turns = deque([session], _TURNS)
        return False

    def take(self, report: wire.Report) -> None:
        self._seen, self.gone = self._clock.now(), False
        if report.session != self.session:
            self._work_limit_factor = 1
        elif self.stalled and report.ticket == self._overrun_ticket:
            self._work_limit_factor *= 2
        self._overrun_ticket = 0
        pending = self._pending.pop(report.ticket, None)
        if pending and pending.answer and not pending.answer.done():
            pending.answer.set_result(report)
        elif pending and pending.instruction.HasField("outcome"):
            self.told.add(pending.instruction.outcome.job)

    def withdraw(self, why: str) -> None:
        """Ends the wait for any answer."""
        for pending in self._pending.values():
            if pending.answer and not pending.answer.done():
                pending.answer.set_exception(Absence(why, at_fault=False))

    def leave(self, why: str) -> None:
        self.gone = True
        self.withdraw(why)
        self._pending.clear()
        self.told.clear()
        self.session = b""
        if self._call:
            self._call.set()

    async def next_instruction(self, wait_s: float) -> wire.Instruction:
        """A newer call ends an older one, so that a silo cannot pile calls up."""
        if self._call:
            self._call.set()
        self._call = call = asyncio.Event()
        try:
            if not self._pending and wait_s:
                with suppress(TimeoutError):
                    async with asyncio.timeout(wait_s):
                        await call.wait()
            if self._call is not call or not self._pending:
                return wire.Instruction()
            pending = next(iter(self._pending.values()))
            pending.delivered = True
            return pending.instruction
        finally:
            self._seen = self._clock.now()
            if self._call is call:
                self._call = None


class Mailboxes:
    def __init__(
        self, outcomes_for: Callable[[str, wire.SiloStatus], Iterable[wire.Outcome]], wait_s: float
    ) -> None:
        self._outcomes_for = outcomes_for
        self._wait_s = min(wait_s, POLL_S)
        self._mailboxes: dict[str, Mailbox] = {}
        self.clock = RunningClock()
        self.changed = asyncio.Event()
        """Set when a job that was waiting might now run."""

    def __getitem__(self, name: str) -> Mailbox:
        return self._mailboxes.get(name) or self._mailboxes.setdefault(name, Mailbox(self.clock))

    async def exchange(self, name: str, report: wire.Report) -> wire.Instruction:
        mailbox = self[name]
        if report.session == mailbox.stopped_session:
            return wire.Instruction()
        if mailbox.is_second_copy(report.session):
            logs.warning("refused a second copy of a silo", silo=name)
            raise RefusedError(
                f"another agent is already running as the silo {name}; stop one of them for good"
            )
        mailbox.take(report)
        if report.leaving:
            mailbox.stopped_session = report.session
            mailbox.leave("it was stopped")
            return wire.Instruction()
        if report.session != mailbox.session or report.status != mailbox.status:
            if report.session != mailbox.session:
                mailbox.told.clear()
            mailbox.session = report.session
            # A copy, or the status would keep the release that it came with in memory.
            mailbox.status = wire.SiloStatus.FromString(report.status.SerializeToString())
            self._tell(name)
            self.changed.set()
        return await mailbox.next_instruction(0 if report.at_once else self._wait_s)

    def silent(self) -> list[str]:
        """Those who have been asked something and are not connected."""
        return sorted(
            name for name, mailbox in self._mailboxes.items() if mailbox.awaited and not mailbox.connected
        )

    def waits(self) -> list[wire.Wait]:
        """Those who have been asked something, and are taking a while."""
        return [wait for name, mailbox in sorted(self._mailboxes.items()) for wait in mailbox.waits(name)]

    def tell_outcomes(self) -> None:
        for name, mailbox in self._mailboxes.items():
            if mailbox.session:
                self._tell(name)

    def _tell(self, name: str) -> None:
        mailbox = self[name]
        mailbox.tell({outcome.job: outcome for outcome in self._outcomes_for(name, mailbox.status)})
