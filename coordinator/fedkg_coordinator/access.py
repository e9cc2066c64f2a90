"""The one gate in front of every call. What is not listed here is refused."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import Counter

from fedkg.errors import FedkgError, InputError, RefusedError, UnreachableError
from fedkg.service import logs
from fedkg.transport.options import ERROR_OF_STATUS, MAX_CALLS_EACH, PROTOCOL_HEADER
from fedkg_coordinator.roster import Roster
from fedkg_crypto.certificates import Certificate, Role, Subject
from fedkg_crypto.errors import SecurityError
from fedkg_proto import PROTOCOL

_OURS, HEALTH_CHECK = "/fedkg.v1.Coordinator/", "/grpc.health.v1.Health/Check"
_MEMBERS = {Role.SILO, Role.VIEWER, Role.ADMIN}

ALLOWED = {HEALTH_CHECK: _MEMBERS} | {
    _OURS + method: roles
    for roles, methods in [
        ({Role.INVITATION}, "Enrol"),
        (_MEMBERS, "Renew CheckIn Describe Fetch"),
        ({Role.SILO}, "Exchange Heartbeat Deliver"),
        ({Role.VIEWER, Role.ADMIN}, "ListMembers ListJobs ListSchedules MakeReport ReadAudit"),
        ({Role.ADMIN}, "Invite SetStanding Upload Submit Steer Unschedule"),
    ]
    for method in methods.split()
}

CALLER: ContextVar[Subject] = ContextVar("caller")
ISSUER: ContextVar[str] = ContextVar("issuer")
"""The name of the authority that issued the caller's certificate."""

_STATUS_OF_ERROR = {error: status for status, error in ERROR_OF_STATUS.items()}
Context = grpc.aio.ServicerContext[Any, Any]


@lru_cache(maxsize=512)
def _read(pem: bytes) -> tuple[Subject, datetime, str]:
    certificate = Certificate(pem.decode())
    return certificate.subject, certificate.expires, certificate.issuer


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, roster: Roster, outcomes: Counter) -> None:
        self._roster, self._outcomes = roster, outcomes
        self._under_way: dict[str, int] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        method = details.method if details.method in ALLOWED else "unknown"
        handler = await continuation(details)

        async def guarded(_messages: object, context: Context) -> Any:
            try:
                with self._counted(self._admit(method, context)):
                    message = await context.read()
                    # Again, because a caller can hold its message back until after a revocation.
                    self._admit(method, context)
                    if not isinstance(message, bytes):
                        raise DecodeError
                    response = await handler.unary_unary(handler.request_deserializer(message), context)
            except grpc.aio.AbortError:
                raise
            except Exception as error:
                status, text = _explain(error)
                self._count(method, status)
                await context.abort(grpc.StatusCode[status], text[:1000])
            self._count(method, "OK")
            return handler.response_serializer(response)

        # The same on the wire as a unary call, for which gRPC would wait for the message before asking us.
        return grpc.stream_unary_rpc_method_handler(guarded)

    @contextmanager
    def _counted(self, caller: Subject) -> Iterator[None]:
        """gRPC's limit on all calls together would let one caller shut the others out."""
        if (under_way := self._under_way.get(caller.name, 0)) >= MAX_CALLS_EACH:
            raise UnreachableError(f"{caller.name} already has {under_way} calls under way")
        self._under_way[caller.name] = under_way + 1
        try:
            yield
        finally:
            self._under_way[caller.name] -= 1

    def _admit(self, method: str, context: Context) -> Subject:
        certificates = list(context.auth_context().get("x509_pem_cert", ()))
        if not certificates:
            raise RefusedError("a client certificate is required")
        caller, expires, issuer = _read(certificates[0])
        # TLS checked these when the connection opened, which may have been long ago.
        if expires < datetime.now(UTC):
            raise RefusedError(f"the certificate of {caller.name} has expired, by the coordinator's clock")
        self._roster.check_issuer(caller, issuer)
        if caller.role not in ALLOWED.get(method, ()):
            raise RefusedError(f"the role {caller.role} may not call {method.rpartition('/')[2]}")
        theirs = dict(iter(context.invocation_metadata() or ())).get(PROTOCOL_HEADER, "unknown")
        if method != HEALTH_CHECK and theirs != str(PROTOCOL):
            raise RefusedError(
                f"version mismatch: the coordinator has protocol {PROTOCOL}, {caller.name} has {theirs!s:.9}"
            )
        self._roster.check(caller)
        CALLER.set(caller)
        ISSUER.set(issuer)
        return caller

    def _count(self, method: str, status: str) -> None:
        self._outcomes.labels(method.rpartition("/")[2], status.lower()).inc()


def _explain(error: Exception) -> tuple[str, str]:
    match error:
        case DecodeError():
            return _STATUS_OF_ERROR[InputError], "the message is malformed"
        case SecurityError():
            return _STATUS_OF_ERROR[RefusedError], str(error)
        case FedkgError():
            return _STATUS_OF_ERROR.get(type(error), "UNAVAILABLE"), str(error)
    logs.exception("a call failed")
    return "INTERNAL", "the coordinator failed; see its log"
