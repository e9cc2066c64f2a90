"""Puts the coordinator together and runs it until SIGTERM or SIGINT."""

import asyncio
import signal
import time
from collections import deque
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from fedkg.transport.options import MAX_CALLS, SERVER_OPTIONS, STOP_GRACE_S  # isort: skip  # before gRPC loads

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from prometheus_client import Gauge

from fedkg.errors import InputError, StateError
from fedkg.service import logs
from fedkg.service.metrics import serving_metrics
from fedkg.storage.files import locked
from fedkg_coordinator import rotation
from fedkg_coordinator.access import Gate
from fedkg_coordinator.blobs import Blobs
from fedkg_coordinator.home import LOCK, Home
from fedkg_coordinator.jobs import Jobs
from fedkg_coordinator.mailbox import TICK_S, Mailboxes
from fedkg_coordinator.metrics import CoordinatorMetrics
from fedkg_coordinator.outcomes import outcomes_for
from fedkg_coordinator.planner import Planner
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.runner import Runner
from fedkg_coordinator.schedules import Schedules
from fedkg_coordinator.service import Service
from fedkg_coordinator.sharing import Sharing
from fedkg_coordinator.submissions import Submissions
from fedkg_crypto.certificates import TlsKey
from fedkg_proto.fedkg_pb2_grpc import add_CoordinatorServicer_to_server

# For the step under way, and then for its commit.
_LAST_STEP_GRACE_S = 2 * STOP_GRACE_S


def run(home: Home, metrics_address: str) -> None:
    with locked(home.folder / LOCK, holder="a coordinator"):
        home.database.check()
        if home.handed_over_at is not None:
            raise StateError(
                "this coordinator was handed over to another machine; "
                "if that one does not run, `fedkg coordinator hand-over --undo` takes it back"
            )
        asyncio.run(_serve(home, metrics_address))


class Assembly(NamedTuple):
    service: Service
    gate: Gate
    metrics: CoordinatorMetrics


def assemble(home: Home) -> Assembly:
    """All of a coordinator but its sockets."""
    roster, jobs = Roster(home), Jobs(home, Blobs(home.database))
    sharing = Sharing(jobs, roster)
    # A silo renews between calls, so no call may take up much of a certificate's life.
    mailboxes = Mailboxes(
        partial(outcomes_for, jobs, sharing), wait_s=home.settings.certificate_lifetime_s / 6
    )
    metrics, submissions = CoordinatorMetrics(jobs, roster, mailboxes), Submissions(jobs, roster, mailboxes)
    schedules = Schedules(home, jobs, submissions)
    runner = Runner(jobs, roster, mailboxes, metrics, submissions, sharing)
    planner = Planner(jobs, roster, mailboxes, submissions, schedules)
    service = Service(home, roster, jobs, mailboxes, submissions, schedules, planner, runner, sharing)
    return Assembly(service, Gate(roster, metrics.calls), metrics)


async def _serve(home: Home, metrics_address: str) -> None:
    service, gate, metrics = assemble(home)
    schedules, runner = service.schedules, service.runner
    certificate = _ServerCertificate(home, metrics.server_expiry, metrics.authority_expiry)

    server = grpc.aio.server(interceptors=[gate], options=SERVER_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
    add_CoordinatorServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    try:
        server.add_secure_port(home.settings.listen_address, certificate.credentials())
    except RuntimeError:
        raise InputError(f"cannot listen on {home.settings.listen_address}: is the port in use?") from None

    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with serving_metrics(metrics.registry, metrics_address):
        await server.start()
        logs.info("started", address=home.settings.address, listen=home.settings.listen_address)
        running = asyncio.create_task(runner.run())
        try:
            while not stop.is_set() and not running.done():
                service.mailboxes.clock.tick()
                if rotation.retire_if_due(home):
                    logs.info("retired the previous authority")
                certificate.renew_if_due()
                schedules.queue_due(time.time())
                await asyncio.wait([running], timeout=TICK_S)
            runner.stop()
            if (await asyncio.wait([running], timeout=_LAST_STEP_GRACE_S))[0]:
                running.result()
        finally:
            running.cancel()
            await server.stop(grace=0.2)
    logs.info("stopped")


class _ServerCertificate:
    """Lives in memory only. gRPC asks for it at each handshake, so renewal needs no restart."""

    def __init__(self, home: Home, expiry: Gauge, authority_expiry: Gauge) -> None:
        self._home, self._expiry, self._authority_expiry = home, expiry, authority_expiry
        self._renewed: deque[grpc.ServerCertificateConfiguration] = deque(maxlen=1)
        self._renew()

    def _renew(self) -> None:
        key, settings = TlsKey(), self._home.settings
        self._authorities = self._home.authorities
        authority = self._authorities.serving
        self._certificate = authority.issue_server(
            key, settings.certificate_names, settings.certificate_lifetime
        )
        pairs = [(key.to_pem().encode(), self._certificate.pem.encode())]
        self._renewed.append(grpc.ssl_server_certificate_configuration(pairs, self._authorities.pem.encode()))
        self._expiry.set(self._certificate.expires.timestamp())
        self._authority_expiry.set(authority.certificate.expires.timestamp())

    def renew_if_due(self) -> None:
        rotated = self._home.authorities.pem != self._authorities.pem
        if rotated or datetime.now(UTC) >= self._certificate.renewal_due:
            self._renew()

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            self._renewed.pop(),
            self._take_renewed,  # type: ignore[arg-type]  # The stubs leave out gRPC's documented None.
            require_client_authentication=True,
        )

    def _take_renewed(self) -> grpc.ServerCertificateConfiguration | None:
        """None keeps gRPC's TLS context. Replacing it at every handshake crashes those under way."""
        try:
            return self._renewed.pop()
        except IndexError:
            return None
