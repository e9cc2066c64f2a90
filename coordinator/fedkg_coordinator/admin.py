"""An admin's connection: from the coordinator's own folder, or with credentials from an invitation."""

from datetime import timedelta
from pathlib import Path

from fedkg.errors import StateError
from fedkg.transport.client import Client, enrol
from fedkg.transport.credentials import Credentials
from fedkg_coordinator.home import Home
from fedkg_crypto.certificates import Role, Subject, TlsKey
from fedkg_proto import fedkg_pb2 as wire

OWNER = Subject("owner", Role.ADMIN, "local")
"""Whoever can read the authority's key, and so could issue any certificate anyway."""

_CREDENTIALS = "credentials.json"


def connect(admin_folder: Path, coordinator_folder: Path, *, proxy: str | None = None) -> Client:
    path = admin_folder / _CREDENTIALS
    if path.exists():
        return Client(Credentials.read(path), proxy=proxy)
    if not coordinator_folder.is_dir():
        raise StateError(
            f"{admin_folder.parent} holds no coordinator and no admin; "
            "run `fedkg coordinator init` or `fedkg admin join INVITATION`"
        )
    home, key = Home(coordinator_folder), TlsKey()
    certificate = home.authority.issue_client(key.signing_request(), OWNER, timedelta(days=7))
    return Client(
        _credentials(home.settings.local_address, home.authority.certificate.pem, certificate.pem, key)
    )


def renew_if_due(client: Client, admin_folder: Path) -> None:
    if client.credentials.own.subject != OWNER:
        client.renew_if_due(admin_folder / _CREDENTIALS)


def join(admin_folder: Path, invitation: Credentials, *, proxy: str | None = None) -> Subject:
    credentials = enrol(invitation, None, proxy=proxy)
    credentials.write(admin_folder / _CREDENTIALS)
    return credentials.own.subject


def invite(client: Client, name: str, role: str, valid: timedelta) -> Credentials:
    key = TlsKey()
    request = wire.InviteRequest(
        name=name, role=role, signing_request=key.signing_request(), valid_s=valid.total_seconds()
    )
    issued = client.call(client.stub.Invite, request)
    return _credentials(issued.address, client.credentials.authority, issued.pem, key)


def _credentials(address: str, authority: str, certificate: str, key: TlsKey) -> Credentials:
    return Credentials(address=address, authority=authority, certificate=certificate, key=key.to_pem())
