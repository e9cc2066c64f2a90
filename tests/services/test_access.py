"""Every RPC with every kind of caller, against a real coordinator."""

import time
from datetime import timedelta

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedkg.errors import FedkgError, InputError, RefusedError
from fedkg.transport.client import Client, enrol, open_channel
from fedkg.transport.options import PIECE_BYTES, PROTOCOL_HEADER
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator import admin
from fedkg_coordinator.home import Home
from fedkg_crypto.certificates import Authority, Role, Subject, TlsKey
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import PROTOCOL
from fedkg_proto import fedkg_pb2 as wire
from stand_ins import credentials_from

pytestmark = pytest.mark.promises

METHODS = [method.name for method in wire.DESCRIPTOR.services_by_name["Coordinator"].methods]
METRIC = {
    "Renew",
    "CheckIn",
    "Describe",
    "Fetch",
    "ListMembers",
    "ListJobs",
    "ListSchedules",
    "MakeReport",
    "ReadAudit",
}
MAY_CALL = {
    "invitation": {"Enrol"},
    "silo": {"Renew", "CheckIn", "Describe", "Fetch", "Exchange", "Heartbeat", "Deliver"},
    "viewer": METRIC,
    "admin": METRIC | {"Invite", "SetStanding", "Upload", "Submit", "Steer", "Unschedule"},
}
HOUR = timedelta(hours=1)


def status(channel, method, message=b"\xff", protocol=PROTOCOL):
    """The default message is malformed, so a call that the gate lets through changes nothing."""
    try:
        call = channel.unary_unary(f"/fedkg.v1.Coordinator/{method}")
        call(message, timeout=20, metadata=[(PROTOCOL_HEADER, str(protocol))])
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


def codes(channel):
    with channel:
        return {method: status(channel, method)[0] for method in [*METHODS, "Unlisted"]}


@pytest.fixture
def member(owner):
    names = set()

    def make(name, role):
        names.add(name)
        invitation = admin.invite(owner, name, "silo" if role == "invitation" else role, HOUR)
        key = IdentityKey.generate() if role == "silo" else None
        return invitation if role == "invitation" else enrol(invitation, key)

    yield make
    for name in names:
        owner.call(owner.stub.SetStanding, wire.StandingRequest(name=name))


@pytest.fixture
def authority(hub_process):
    return Home(hub_process.home(COORDINATOR) / "coordinator").authority


@pytest.mark.parametrize("role", MAY_CALL)
def test_each_role_reaches_its_own_calls_and_no_others(member, role):
    expected = {
        m: "INVALID_ARGUMENT" if m in MAY_CALL[role] else "PERMISSION_DENIED" for m in [*METHODS, "Unlisted"]
    }
    assert codes(open_channel(member(f"some-{role}", role))) == expected


def test_no_call_is_reached_without_a_certificate_from_the_authority(hub_process, authority):
    direct = [("grpc.enable_http_proxy", 0)]
    anonymous = grpc.ssl_channel_credentials(authority.certificate.pem.encode())
    foreign = credentials_from(Authority.generate(), admin.OWNER, hub_process.address, trusting=authority)
    for channel in (
        grpc.insecure_channel(hub_process.address, direct),
        grpc.secure_channel(hub_process.address, anonymous, direct),
        open_channel(foreign),
    ):
        assert set(codes(channel).values()) == {"UNAVAILABLE"}


def test_a_client_refuses_a_server_from_another_authority(hub_process, authority):
    credentials = credentials_from(authority, admin.OWNER, hub_process.address, trusting=Authority.generate())
    assert set(codes(open_channel(credentials)).values()) == {"UNAVAILABLE"}


def test_revocation_and_enrolling_again_hold_from_the_next_call(owner, member):
    with Client(member("fickle", "viewer")) as old:
        assert old.describe().role == "viewer"
        with Client(member("fickle", "viewer")) as new:
            with pytest.raises(RefusedError, match="revoked"):
                old.describe()
            assert new.describe().name == "fickle"
            owner.call(owner.stub.SetStanding, wire.StandingRequest(name="fickle"))
            assert set(codes(open_channel(new.credentials)).values()) == {"PERMISSION_DENIED"}


def test_a_certificate_that_expires_on_an_open_connection_is_refused(hub_process, authority):
    credentials = credentials_from(authority, admin.OWNER, hub_process.address, timedelta(seconds=3))
    with open_channel(credentials) as channel:
        assert status(channel, "Describe", b"")[0] == "OK"
        time.sleep(3.1)
        assert "expired" in status(channel, "Describe", b"")[1]


def test_an_invitation_works_once_and_a_mistake_does_not_use_it_up(member):
    invitation = member("once", "invitation")
    with pytest.raises(InputError, match="silo join"):
        enrol(invitation, None)
    key = IdentityKey.generate()
    assert enrol(invitation, key).own.subject == Subject("once", Role.SILO, invitation.own.subject.enrolment)
    with pytest.raises(RefusedError, match="has been used"):
        enrol(invitation, IdentityKey.generate())
    with pytest.raises(RefusedError, match="already enrolled as once"):
        enrol(member("twin", "invitation"), key)


def test_enrolling_needs_proof_of_the_identity_key_and_has_few_attempts(member):
    invitation = member("guesser", "invitation")
    theft = wire.EnrolRequest(
        signing_request=TlsKey().signing_request(),
        identity=IdentityKey.generate().identity.raw,
        proof=bytes(64),
    )
    with Client(invitation) as client:
        for _ in range(5):
            with pytest.raises(RefusedError, match="signature"):
                client.call(client.stub.Enrol, theft)
    with pytest.raises(RefusedError, match="withdrawn"):
        enrol(invitation, IdentityKey.generate())


def test_another_protocol_is_refused_by_name(owner):
    with open_channel(owner.credentials) as channel:
        assert status(channel, "Describe", b"", 99)[1].endswith(f"has protocol {PROTOCOL}, owner has 99")


def test_an_oversized_message_is_refused_by_the_server(owner):
    tls = (
        text.encode()
        for text in (owner.credentials.authority, owner.credentials.key, owner.credentials.certificate)
    )
    unlimited = [("grpc.enable_http_proxy", 0), ("grpc.max_send_message_length", -1)]
    with grpc.secure_channel(
        owner.credentials.address, grpc.ssl_channel_credentials(*tls), unlimited
    ) as channel:
        assert status(channel, "Upload", bytes(8 * PIECE_BYTES))[0] == "RESOURCE_EXHAUSTED"
    assert owner.describe().name == "owner"


def test_large_blobs_travel_in_pieces(owner):
    whole = bytes(range(256)) * (5 * PIECE_BYTES // 512)
    digest = owner.upload(whole)
    assert owner.fetch(digest) == whole
    with pytest.raises(InputError, match="wrong length"):
        owner.fetch(digest, 100)
    with pytest.raises(FedkgError, match="no longer holds"):
        owner.fetch(bytes(32))


def test_the_health_service_answers_members(owner):
    with open_channel(owner.credentials) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
