"""The agent's loop: dial out, answer, dial again. No step depends on one connection surviving."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from fedkg.errors import FedkgError, InputError, UnreachableError, is_out_of_memory
from fedkg.service import logs
from fedkg.service.metrics import serving_metrics
from fedkg.storage.files import locked
from fedkg.task.registry import get_task
from fedkg.transport.member import MemberClient
from fedkg.transport.options import STOP_GRACE_S
from fedkg_proto import fedkg_pb2 as wire
from fedkg_silo import datasets
from fedkg_silo.heartbeat import Heartbeat
from fedkg_silo.home import Home
from fedkg_silo.metrics import SiloMetrics
from fedkg_silo.responder import Responder
from fedkg_silo.worker import Worker

_RETRY_S = 0.5
_SHORT_GRACE_S = 1.0


class _Stop(BaseException):
    pass


def run(home: Home, metrics_address: str) -> None:
    """Returns after SIGTERM or SIGINT."""
    with locked(home.folder / "agent.lock", holder="an agent"):
        home.database.check()
        home.balances.check()
        for dataset in home.registry.now().datasets.values():
            # The worker reports a file that cannot be read. It must not stop the other data sets' jobs.
            with suppress(InputError, MemoryError):
                table = datasets.read(home, dataset, strict=False)
                home.balances.note(dataset.name, get_task(dataset.task).unit_spans(table))
                del table
        worker = Worker(home)
        metrics = SiloMetrics(home, worker)
        with (
            serving_metrics(metrics.registry, metrics_address),
            MemberClient(
                home.credentials_path, proxy=home.policy.proxy, patterns=lambda: home.policy.follow_moves_to
            ) as client,
        ):
            fingerprint = home.identity_key.identity.fingerprint
            logs.info("started", silo=client.credentials.own.subject.name, fingerprint=fingerprint)
            worker.start()
            loop = _Loop(home, client, Responder(home, client.fetch, worker), metrics)
            loop.run()
            logs.info("stopped")
            if loop.interrupted:
                # Other ranks may be in the middle of a sum, and cannot be told to stop.
                sys.exit(0)


class _Loop:
    def __init__(self, home: Home, client: MemberClient, responder: Responder, metrics: SiloMetrics) -> None:
        self._home, self._client, self._responder, self._metrics = home, client, responder, metrics
        self._credentials = client.credentials
        self._session = os.urandom(16)
        self._consent: object = None
        self._report = wire.Report()
        self._connected: bool | None = None
        self._heartbeat = Heartbeat(client)
        self._in_hand: wire.Instruction | None = None
        self._stopping = self._interruptible = False
        self.interrupted = False
        """Whether a signal cut the work on an answer short."""

    def run(self) -> None:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGALRM, self._interrupt_work)
        with suppress(_Stop):
            while True:
                try:
                    self._exchange()
                except UnreachableError as error:
                    self._note_link(False, cause=str(error))
                    with self._waiting():
                        time.sleep(_RETRY_S)
        signal.setitimer(signal.ITIMER_REAL, 0)
        # Sends the last answer, and tells the coordinator not to wait for this silo until the deadline.
        self._report.leaving, self._report.session = True, self._session
        with suppress(FedkgError):
            self._client.call(self._client.stub.Exchange, self._report, timeout=3)

    def _exchange(self) -> None:
        """Until the call succeeds, `_report` stays as it is, so a retry sends the same bytes."""
        self._keep_current()
        decisions = self._home.registry.now()
        consent = self._home.policy, decisions.approved, decisions.trusted
        if consent != self._consent:
            # A new session is sent outcomes again, so a model that was refused may now be taken.
            self._consent, self._session = consent, os.urandom(16)
        self._report.session = self._session
        self._report.status.CopyFrom(self._responder.status())
        self._report.at_once = not self._connected
        with self._waiting():
            instruction = self._client.call(self._client.stub.Exchange, self._report)
        self._note_link(True)
        self._report = wire.Report()
        with self._metrics.answering(instruction), self._working_on(instruction):
            self._report = self._responder.answer(instruction)
            if instruction.HasField("step") and self._report.HasField("release"):
                # The coordinator asks again for whatever does not arrive.
                with suppress(FedkgError):
                    self._client.deliver(instruction.ticket, self._responder.last_release)
        self._metrics.count(self._report)

    def _keep_current(self) -> None:
        with self._waiting():
            self._client.keep_current()
        before, now = self._credentials, self._client.credentials
        self._credentials = now
        if now.certificate != before.certificate:
            logs.info("renewed the certificate", expires=now.own.expires, authority=now.own.issuer)
        if now.address != before.address:
            logs.info("followed the coordinator", address=now.address)
        if now.announced_address != before.announced_address and (address := self._client.awaiting_approval):
            logs.warning("the coordinator is moving; `fedkg silo move` approves its address", address=address)

    def _note_link(self, connected: bool, **fields: str) -> None:
        if connected != self._connected:
            self._connected = connected
            self._metrics.connected.set(connected)
            (logs.info if connected else logs.warning)("connected" if connected else "disconnected", **fields)

    @contextmanager
    def _working_on(self, instruction: wire.Instruction) -> Iterator[None]:
        try:
            self._in_hand = instruction
            if self._stopping:
                self._limit_work()
            with self._heartbeat.working():
                yield
        except Exception as error:
            if self.interrupted:
                # A library may turn what a signal handler raises into an error of its own.
                raise _Stop from None
            if is_out_of_memory(error):
                raise MemoryError from error
            raise
        finally:
            self._in_hand = None

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """A signal stops the agent at once only while it waits."""
        self._interruptible = True
        try:
            if self._stopping:
                raise _Stop
            yield
        finally:
            self._interruptible = False

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        again, self._stopping = self._stopping, True
        if self._interruptible:
            raise _Stop
        if again:
            self._interrupt_work()
        self._limit_work()

    def _limit_work(self) -> None:
        """A step that is not handed in costs every member budget, so it gets longer than other work."""
        is_step = self._in_hand is not None and self._in_hand.HasField("step")
        grace_s = STOP_GRACE_S if is_step else _SHORT_GRACE_S
        signal.setitimer(signal.ITIMER_REAL, grace_s)

    def _interrupt_work(self, *_: object) -> None:
        if self._in_hand is not None:
            # Only once, so that the work can remove its scratch files on the way out.
            self._in_hand, self.interrupted = None, True
            raise _Stop
