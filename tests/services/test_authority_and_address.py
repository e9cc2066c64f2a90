"""Rotating the authority and moving the address, against a real coordinator."""

import re
import select
import socket
import time
from datetime import timedelta

import pytest

from federations import wait_for
from fedkg.errors import InputError, RefusedError, StateError, UnreachableError
from fedkg.storage.archive import Passphrase
from fedkg.transport.address import host_and_port
from fedkg.transport.client import Client, enrol
from fedkg.transport.credentials import Credentials
from fedkg.transport.member import MemberClient, approve_move
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator import admin, backup, moving, rotation, server
from fedkg_coordinator.authorities import Authorities
from fedkg_coordinator.home import Home
from fedkg_coordinator.roster import Roster
from fedkg_coordinator.settings import CoordinatorSettings
from fedkg_crypto.certificates import Authority, TlsKey
from fedkg_crypto.errors import SecurityError
from fedkg_proto import fedkg_pb2 as wire
from monitoring.web import fetch
from stand_ins import credentials_from

HOUR, PASSPHRASE = timedelta(hours=1), Passphrase("correct horse battery")


class Hub:
    def __init__(self, federation):
        self.federation, folder = federation, federation.home(COORDINATOR) / "coordinator"
        self.home = Home.create(folder, CoordinatorSettings(address=federation.address))
        federation.start(COORDINATOR)

    def owner(self):
        return connect(self.federation.home(COORDINATOR))

    def invite(self, name):
        with self.owner() as owner:
            return admin.invite(owner, name, "viewer", HOUR)

    def member(self, name):
        enrol(self.invite(name), None).write(path := self.federation.folder / f"{name}.json")
        return path

    def rotate(self):
        rotation.begin(self.home, by="test")
        # The owner's next certificate is from the new authority, so this waits until that is trusted.
        with self.owner():
            pass


@pytest.fixture
def hub(federation, monkeypatch):
    monkeypatch.setenv("FEDKG_WAIT_S", "120")
    return Hub(federation)


def check_in(path, *patterns):
    with MemberClient(path, patterns=lambda: patterns) as client:
        client.keep_current()
        client.describe()
        return client.credentials


def test_an_overlap_waits_for_absent_members_and_open_invitations_and_then_ends_by_itself(hub):
    prompt, absent, invitation = hub.member("prompt"), hub.member("absent"), hub.invite("invited")
    hub.member("revoked")
    with hub.owner() as owner:
        owner.call(owner.stub.SetStanding, wire.StandingRequest(name="revoked"))
    hub.rotate()
    new = hub.home.authority.certificate
    with pytest.raises(InputError, match="under way"):
        rotation.begin(hub.home, by="test")
    assert rotation.left_behind(hub.home) == ["absent", "invited", "prompt"]
    assert check_in(prompt).own.issuer == new.name
    newcomer = hub.member("newcomer")
    assert enrol(invitation, None).own.issuer == new.name
    assert rotation.left_behind(hub.home) == ["absent"] and not rotation.retire_if_due(hub.home)

    assert len(check_in(absent).authorities) == 2
    wait_for(lambda: not hub.home.authorities.rotating)
    metrics = hub.federation.metrics[COORDINATOR]

    def expiry():
        return float(re.search(r"^fedkg_authority_expiry\S+ (.*)", fetch(metrics, "/metrics"), re.M)[1])

    wait_for(lambda: expiry() == new.expires.timestamp())
    assert {check_in(path).authority for path in (prompt, absent, newcomer)} == {new.pem}


@pytest.mark.promises
def test_a_retired_authority_opens_nothing_not_even_on_an_open_connection(hub):
    straggler, old = hub.member("straggler"), hub.home.authority
    hub.rotate()
    with Client(credentials_from(old, admin.OWNER, hub.federation.address)) as thief:
        assert thief.describe().name == "owner"
        with pytest.raises(RefusedError, match="not renewed"):
            thief.call(thief.stub.Renew, wire.CertificateRequest(signing_request=TlsKey().signing_request()))
        assert rotation.retire(hub.home, by="test") == ["straggler"]
        with pytest.raises(RefusedError, match="retired authority"):
            thief.describe()
    with pytest.raises((RefusedError, UnreachableError)):
        check_in(straggler)
    secret = old.key.to_pem().splitlines()[2].encode()
    assert not any(secret in path.read_bytes() for path in hub.home.folder.iterdir())


@pytest.mark.promises
def test_an_announced_address_is_dialled_only_once_it_is_approved(hub):
    path, inside = hub.member("member"), hub.federation.free_address()
    moving.announce(hub.home, inside, by="test")
    assert check_in(path).announced_address == inside and moving.left_behind(hub.home) == ["member"]
    hub.federation.stop(COORDINATOR)
    with socket.create_server(host_and_port(inside)) as listener:
        for patterns in [], ["*.example.org:*", "127.0.0.1:1"]:
            with pytest.raises(UnreachableError, match=f"`fedkg admin move {inside}` approves"):
                check_in(path, *patterns)
        assert select.select([listener], [], [], 0)[0] == []

    moving.finish(hub.home, by="test")
    hub.federation.start(COORDINATOR)
    with hub.owner():
        (copy := path.with_name("copy.json")).write_bytes(path.read_bytes())
        assert check_in(copy, "127.0.0.1:*").address == inside
        moved = approve_move(path, inside)
    assert (moved.address, moved.next_address, moving.left_behind(hub.home)) == (inside, None, [])


def test_an_approved_address_is_not_adopted_unless_the_coordinator_answers_there(hub):
    path, mistyped = hub.member("member"), hub.federation.free_address()
    assert approve_move(path, mistyped).next_address == mistyped
    hub.federation.stop(COORDINATOR)
    with pytest.raises(UnreachableError, match=f"{hub.federation.address}.*{mistyped}"):
        check_in(path)
    assert approve_move(path, hub.federation.address).next_address is None
    with pytest.raises(InputError, match="HOST:PORT"):
        approve_move(path, "unix:/run/socket")


@pytest.mark.parametrize(
    "directions",
    [
        {"authorities": ""},
        {"authorities": "-----END CERTIFICATE-----"},
        {"authorities": Authority.generate().certificate.pem},
        {"authorities": Authority.generate().certificate.pem * 100},
        {"next_address": "unix:/run/socket"},
        {"next_address": "a:1`; reboot"},
    ],
    ids=["empty", "torn", "foreign", "many", "socket", "command"],
)
def test_malformed_directions_leave_the_credentials_as_they_were(tmp_path, directions):
    credentials = credentials_from(Authority.generate(), admin.OWNER)
    credentials.write(path := tmp_path / "credentials.json")
    with MemberClient(path) as client, pytest.raises((InputError, SecurityError)):
        client.call = lambda *_, **__: wire.Directions(**{"authorities": credentials.authority} | directions)
        client.keep_current()
    assert Credentials.read(path).model_dump() == credentials.model_dump()


@pytest.fixture
def stopped(tmp_path):
    """A coordinator's folder with one member and one open invitation."""
    home = Home.create(tmp_path / "old", CoordinatorSettings(address="127.0.0.1:1"))
    roster, request = Roster(home), TlsKey().signing_request()
    roster.enrol(roster.invite("member", "viewer", request, 60, by="test").subject, request, b"", b"")
    roster.invite("invited", "viewer", request, 60, by="test")
    return home


def standing(home):
    return Roster(home).members()[0].standing, home.database.value("SELECT count(*) FROM invitations")


def test_an_overlap_ends_when_those_left_behind_or_the_authority_have_expired(stopped, monkeypatch):
    rotation.begin(stopped, by="test")
    assert not rotation.retire_if_due(stopped)
    Authorities.of(stopped.authority, Authority.generate(timedelta(seconds=-1))).write(stopped.folder)
    assert rotation.retire_if_due(stopped)
    rotation.begin(stopped, by="test")
    later = time.time() + 31 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert rotation.retire_if_due(stopped)


def test_only_a_fresh_hand_over_keeps_members_approved(stopped, tmp_path, monkeypatch):
    file = tmp_path / "hub.move"
    moving.announce(stopped, "localhost:2", by="test")
    with pytest.raises(StateError, match="cannot write"):
        backup.hand_over(stopped, stopped.folder / "coordinator.toml/below", PASSPHRASE)
    assert stopped.handed_over_at is None

    backup.hand_over(stopped, file, PASSPHRASE)
    with pytest.raises(StateError, match="was handed over"):
        server.run(stopped, "127.0.0.1:0")
    assert backup.restore(file, tmp_path / "new", PASSPHRASE)
    new = Home(tmp_path / "new")
    assert (new.settings.address, new.handed_over_at, standing(new)) == ("localhost:2", None, ("approved", 1))

    later = time.time() + 86_401
    monkeypatch.setattr(time, "time", lambda: later)
    assert not backup.restore(file, tmp_path / "late", PASSPHRASE)
    backup.take_back(stopped)
    for home in Home(tmp_path / "late"), stopped:
        assert (home.handed_over_at, standing(home)) == (None, ("unconfirmed", 0))
