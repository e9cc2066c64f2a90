"""An admin's connection: from the coordinator's own folder, or with credentials from an invitation."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from fedkg.errors import StateError
from fedkg.transport.client import Client, enrol
from fedkg.transport.credentials import Credentials
from fedkg.transport.member import MemberClient
from fedkg_coordinator.home import Home
from fedkg_crypto.certificates import Role, Subject, TlsKey
from fedkg_proto import fedkg_pb2 as wire

OWNER = Subject("owner", Role.ADMIN, "local")
"""Whoever can read the authority's key, and so could issue any certificate anyway."""

CREDENTIALS = "credentials.json"


class _OwnerClient(Client):
    """Issues its own certificate, and again after a rotation or when that is due."""

    def __init__(self, home: Home) -> None:
        self._home = home
        super().__init__(self._issue())

    def _issue(self) -> Credentials:
        authorities, key = self._home.authorities, TlsKey()
        certificate = authorities.issuing.issue_client(key.signing_request(), OWNER, timedelta(days=7))
        return _credentials(self._home.settings.local_address, authorities.pem, certificate.pem, key)

    def keep_current(self) -> None:
        if self._unreachable:
            self._home = Home(self._home.folder)
        held = self.credentials
        current = self._home.settings.local_address, self._home.authorities.pem
        if (held.address, held.authority) != current or datetime.now(UTC) >= held.own.renewal_due:
            self.use(self._issue())


def connect(admin_folder: Path, coordinator_folder: Path, *, proxy: str | None = None) -> Client:
    if (admin_folder / CREDENTIALS).exists():
        return MemberClient(admin_folder / CREDENTIALS, proxy=proxy)
    if not coordinator_folder.is_dir():
        raise StateError(
            f"{admin_folder.parent} holds no coordinator and no admin; "
            "run `fedkg coordinator init` or `fedkg admin join INVITATION`"
        )
    return _OwnerClient(Home(coordinator_folder))


def join(admin_folder: Path, invitation: Credentials, *, proxy: str | None = None) -> Subject:
    credentials = enrol(invitation, None, proxy=proxy)
    credentials.write(admin_folder / CREDENTIALS)
    return credentials.own.subject


def invite(client: Client, name: str, role: str, valid: timedelta) -> Credentials:
    key = TlsKey()
    request = wire.InviteRequest(
        name=name, role=role, signing_request=key.signing_request(), valid_s=valid.total_seconds()
    )
    issued = client.call(client.stub.Invite, request)
    return _credentials(issued.address, issued.authorities, issued.pem, key)


def _credentials(address: str, authority: str, certificate: str, key: TlsKey) -> Credentials:
    return Credentials(address=address, authority=authority, certificate=certificate, key=key.to_pem())
