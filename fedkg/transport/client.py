"""The dialling side, for silos and admins."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import grpc

from fedkg.errors import InputError, UnreachableError
from fedkg.transport import options
from fedkg.transport.credentials import Credentials
from fedkg.transport.pieces import data_of, later_offsets, piece_of
from fedkg_crypto.certificates import Role, TlsKey
from fedkg_crypto.hashing import framed, sha256
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import PROTOCOL
from fedkg_proto import fedkg_pb2 as wire
from fedkg_proto.fedkg_pb2_grpc import CoordinatorStub

Request = TypeVar("Request")
Response = TypeVar("Response")

_METADATA = ((options.PROTOCOL_HEADER, str(PROTOCOL)),)


def open_channel(credentials: Credentials, proxy: str | None = None) -> grpc.Channel:
    credentials.check_not_expired()
    tls = grpc.ssl_channel_credentials(
        credentials.authority.encode(), credentials.key.encode(), credentials.certificate.encode()
    )
    if proxy:
        # gRPC has no channel option for this. It reads the variable here, and it takes `no_proxy`'s place.
        os.environ["no_grpc_proxy"] = ""  # noqa: SIM112
    # Without this, gRPC would send even loopback traffic to the proxy in the environment.
    route = ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)
    return grpc.secure_channel(f"dns:///{credentials.address}", tls, [*options.CLIENT_OPTIONS, route])


class Client:
    def __init__(self, credentials: Credentials, *, proxy: str | None = None) -> None:
        self._proxy = proxy
        self._unreachable = False
        self._connect(credentials)

    def _connect(self, credentials: Credentials) -> None:
        self._channel = open_channel(credentials, self._proxy)
        self.credentials, self.stub = credentials, CoordinatorStub(self._channel)

    def use(self, credentials: Credentials) -> None:
        """A gRPC client cannot reload its certificates, so a change to them builds a new channel."""
        old_channel, fields = self._channel, {"address", "authority", "certificate"}
        if credentials.model_dump(include=fields) == self.credentials.model_dump(include=fields):
            self.credentials = credentials
            return
        self._connect(credentials)
        old_channel.close()

    def keep_current(self) -> None:
        """For whoever holds a client for long to call between other calls. These credentials are fixed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        *,
        timeout: float = options.CALL_TIMEOUT_S,
    ) -> Response:
        with self._explained():
            return method(request, timeout=timeout, metadata=_METADATA)

    def _call_each(
        self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", requests: Iterable[Request]
    ) -> Iterator[Response]:
        """Responses in order, with several calls under way."""
        calls: deque[grpc.Future[Response]] = deque()
        try:
            with self._explained():
                for request in requests:
                    calls.append(method.future(request, timeout=options.CALL_TIMEOUT_S, metadata=_METADATA))
                    if len(calls) == options.PIECES_AT_ONCE:
                        yield calls[0].result()
                        calls.popleft()
                yield from (call.result() for call in calls)
        finally:
            for call in calls:
                call.cancel()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            self.credentials.check_not_expired()
            kind = options.ERROR_OF_STATUS.get(error.code().name, UnreachableError)
            self._unreachable = kind is UnreachableError
            failure = f"no service from {self.credentials.address}: " if self._unreachable else ""
            raise kind(f"{failure}{error.details()}") from None
        self._unreachable = False

    def describe(self) -> wire.Description:
        return self.call(self.stub.Describe, wire.Empty(), timeout=10)

    def fetch(self, digest: bytes, length: int | None = None) -> bytes:
        """Given the `length` that it must have, a download of another is refused at its first piece."""
        first = self.call(self.stub.Fetch, wire.FetchRequest(digest=digest))
        whole, length = bytearray(data_of(first, offset=0, whole_length=length)), first.whole_length
        later = (wire.FetchRequest(digest=digest, offset=offset) for offset in later_offsets(length))
        for piece in self._call_each(self.stub.Fetch, later):
            whole += data_of(piece, offset=len(whole), whole_length=length)
        if sha256(memoryview(whole)) != digest:
            raise InputError("a download does not match its digest")
        return bytes(whole)

    def deliver(self, ticket: int, release: memoryview) -> None:
        """All but the first piece, which goes with the answer."""
        later = (
            wire.Delivery(ticket=ticket, piece=piece_of(release, at)) for at in later_offsets(len(release))
        )
        for _ in self._call_each(self.stub.Deliver, later):
            pass

    def upload(self, whole: bytes) -> bytes:
        digest = sha256(whole)
        for offset in range(0, max(len(whole), 1), options.PIECE_BYTES):
            self.call(self.stub.Upload, wire.UploadRequest(digest=digest, piece=piece_of(whole, offset)))
        return digest


def enrolment_statement(signing_request: str) -> bytes:
    return framed(b"fedkg enrolment 1", signing_request.encode())


def enrol(invitation: Credentials, identity: IdentityKey | None, *, proxy: str | None = None) -> Credentials:
    """Trade an invitation for a certificate, on a key that is made here. Only a silo has an `identity`."""
    if invitation.own.subject.role is not Role.INVITATION:
        raise InputError("that file is not an invitation; `fedkg admin invite NAME` makes one")
    key = TlsKey()
    request = wire.EnrolRequest(signing_request=key.signing_request())
    if identity:
        request.identity = identity.identity.raw
        request.proof = identity.sign(enrolment_statement(request.signing_request))
    with Client(invitation, proxy=proxy) as client:
        issued = client.call(client.stub.Enrol, request)
    return invitation.changed(authority=issued.authorities, certificate=issued.pem, key=key.to_pem())
