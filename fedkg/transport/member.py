"""An enrolled member's connection, which follows renewals, a new authority and a move to a new address.

The coordinator only announces an address. It is dialled once this side has approved it, because a hostile
coordinator could otherwise have members probe hosts inside their own firewalls.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from fedkg.errors import UnreachableError
from fedkg.transport.client import Client
from fedkg.transport.credentials import Credentials
from fedkg.transport.options import CHECK_IN_S, CHECK_IN_TIMEOUT_S
from fedkg_crypto.certificates import Role, TlsKey
from fedkg_proto import fedkg_pb2 as wire


def approved_addresses(credentials: Credentials, patterns: Sequence[str] = ()) -> list[str]:
    """In the order in which to try them. An announced address is among them if it matches a pattern."""
    announced = credentials.announced_address
    matches = announced and any(fnmatchcase(announced.lower(), each.lower()) for each in patterns)
    addresses = credentials.address, credentials.next_address, announced if matches else None
    return list(dict.fromkeys(address for address in addresses if address))


def awaiting_approval(credentials: Credentials, patterns: Sequence[str] = ()) -> str | None:
    announced = credentials.announced_address
    return None if announced in approved_addresses(credentials, patterns) else announced


class MemberClient(Client):
    """The file at `path` is the truth, since other commands change it while an agent runs."""

    def __init__(
        self, path: Path, *, proxy: str | None = None, patterns: Callable[[], Sequence[str]] = tuple
    ) -> None:
        super().__init__(Credentials.read(path), proxy=proxy)
        self._path, self._patterns, self._check_in_at = path, patterns, 0.0

    @property
    def awaiting_approval(self) -> str | None:
        return awaiting_approval(self.credentials, self._patterns())

    def keep_current(self) -> None:
        due = time.monotonic() >= self._check_in_at or datetime.now(UTC) >= self.credentials.own.renewal_due
        if due or self._unreachable:
            # The second time tells the coordinator that a change has been taken up.
            if self._check_in():
                self._check_in()
            self._check_in_at = time.monotonic() + CHECK_IN_S

    def _check_in(self) -> bool:
        """Whether the credentials changed."""
        stored = Credentials.read(self._path)
        directions = self._reach(stored)
        changes: dict[str, str | None] = {
            "announced_address": directions.next_address or None,
            "authority": directions.authorities,
        }
        if self.credentials.address != stored.address:
            changes |= {"address": self.credentials.address, "next_address": None}
        wanted = stored.changed(**changes)
        if datetime.now(UTC) >= wanted.own.renewal_due or wanted.own.issuer != wanted.authorities[0].name:
            key = TlsKey()
            issued = self.call(
                self.stub.Renew, wire.CertificateRequest(signing_request=key.signing_request())
            )
            changes |= {"authority": issued.authorities, "certificate": issued.pem, "key": key.to_pem()}
        elif wanted.model_dump() == stored.model_dump():
            return False
        self.use(Credentials.update(self._path, **changes))
        return True

    def _reach(self, stored: Credentials) -> wire.Directions:
        """Leaves the connection at the first approved address that answers as this coordinator."""
        waiting = awaiting_approval(stored, self._patterns())
        request = wire.CheckInRequest(approved_address="" if waiting else stored.announced_address or "")
        failures = []
        for address in approved_addresses(stored, self._patterns()):
            self.use(stored.model_copy(update={"address": address}))
            try:
                return self.call(self.stub.CheckIn, request, timeout=CHECK_IN_TIMEOUT_S)
            except UnreachableError as error:
                failures.append(str(error))
        if waiting:
            side = "silo" if stored.own.subject.role is Role.SILO else "admin"
            failures.append(f"it announced a move, which `fedkg {side} move {waiting}` approves")
        raise UnreachableError("; ".join(failures))


def approve_move(path: Path, address: str, *, proxy: str | None = None) -> Credentials:
    """The present address stays in use for as long as it answers. Naming it withdraws an approval."""
    present = Credentials.read(path).address
    Credentials.update(path, next_address=None if address == present else address)
    with MemberClient(path, proxy=proxy) as client, suppress(UnreachableError):
        client.keep_current()
    return Credentials.read(path)
