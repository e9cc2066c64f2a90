"""Who may call the coordinator. This grants no place in a cohort: only the silos' own trust does."""

import os
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from functools import cached_property

from fedkg.engine.spec import MAX_SILOS
from fedkg.errors import InputError, RefusedError, UnreachableError
from fedkg.service.names import checked_name
from fedkg.transport.client import enrolment_statement
from fedkg_coordinator.admin import OWNER
from fedkg_coordinator.home import Home
from fedkg_crypto.certificates import Certificate, Role, Subject
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire

_MAX_ATTEMPTS = 5
_LONGEST_INVITATION = timedelta(days=7)


class Standing(StrEnum):
    APPROVED = "approved"
    REVOKED = "revoked"
    UNCONFIRMED = "unconfirmed"
    """After a restore, which may have lost a revocation."""


@dataclass(frozen=True)
class Member:
    name: str
    role: str
    enrolment: str
    identity: bytes
    standing: str
    expires: float


class Roster:
    def __init__(self, home: Home) -> None:
        self._home, self._db = home, home.database

    def members(self) -> list[Member]:
        return [Member(*row) for row in self._db.run("SELECT * FROM members ORDER BY rowid")]

    def silos(self) -> dict[str, Identity]:
        """The approved ones, oldest first."""
        approved = (m for m in self.members() if m.role == Role.SILO and m.standing == Standing.APPROVED)
        return {member.name: Identity(member.identity) for member in approved}

    @cached_property
    def statuses(self) -> dict[str, wire.SiloStatus]:
        """Each silo's trust, data sets and floor on c, as it last stated them, even before a restart."""
        return {silo: wire.SiloStatus.FromString(raw) for silo, raw in self._db.run("SELECT * FROM statuses")}

    def record_status(self, silo: str, status: wire.SiloStatus) -> bool:
        """Whether it has changed."""
        lasting = wire.SiloStatus(
            trusted=status.trusted,
            datasets=[wire.Dataset(task=dataset.task, name=dataset.name) for dataset in status.datasets],
            least_colluders=status.least_colluders,
        )
        if self.statuses.get(silo) == lasting:
            return False
        self._db.run("REPLACE INTO statuses VALUES (?, ?)", silo, lasting.SerializeToString())
        self.statuses[silo] = lasting
        return True

    def _member(self, name: str) -> Member | None:
        rows = self._db.run("SELECT * FROM members WHERE name = ?", name)
        return Member(*rows[0]) if rows else None

    def check(self, caller: Subject) -> None:
        if caller == OWNER:
            return
        if caller.role is Role.INVITATION:
            attempts = self._db.value(
                "SELECT attempts FROM invitations WHERE enrolment = ?", caller.enrolment
            )
            if attempts is None or attempts >= _MAX_ATTEMPTS:
                raise RefusedError("this invitation has been used or withdrawn; ask an admin for another")
            return
        member = self._member(caller.name)
        if member is None or (member.enrolment, member.role) != (caller.enrolment, caller.role):
            raise RefusedError(
                f"this certificate of {caller.name} is revoked: its enrolment is no longer known"
            )
        if member.standing == Standing.UNCONFIRMED:
            raise UnreachableError(f"it was restored, and waits for `fedkg admin approve {caller.name}`")
        if member.standing != Standing.APPROVED:
            raise RefusedError(f"{caller.name} has been revoked")

    def invite(self, name: str, role: str, signing_request: str, valid_s: float, *, by: str) -> Certificate:
        """Takes the place of any earlier invitation for the name."""
        if role not in (Role.SILO, Role.VIEWER, Role.ADMIN):
            raise InputError(f"unknown role {role!r}; choose silo, viewer or admin")
        if not 1 <= valid_s <= _LONGEST_INVITATION.total_seconds():
            raise InputError(
                f"an invitation is valid for between a second and {_LONGEST_INVITATION.days} days"
            )
        member = self._member(checked_name(name))
        if name == OWNER.name or (member and member.role != role):
            raise InputError(f"the name {name} is taken by another role")
        subject = Subject(name, Role.INVITATION, os.urandom(16).hex())
        certificate = self._home.authority.issue_client(signing_request, subject, timedelta(seconds=valid_s))
        with self._db.transaction():
            self._db.run("DELETE FROM invitations WHERE name = ?", name)
            self._db.run(
                "INSERT INTO invitations VALUES (?, ?, ?, 0, ?, ?)",
                *(subject.enrolment, name, role, certificate.issuer, certificate.expires.timestamp()),
            )
            self._home.journal.append("invite", name=name, role=role, by=by)
        return certificate

    def enrol(self, invited: Subject, signing_request: str, identity: bytes, proof: bytes) -> Certificate:
        self.check(invited)
        self._db.run("UPDATE invitations SET attempts = attempts + 1 WHERE enrolment = ?", invited.enrolment)
        with self._db.transaction():
            role = Role(self._db.value("SELECT role FROM invitations WHERE enrolment = ?", invited.enrolment))
            if bool(identity) != (role is Role.SILO):
                command = "silo" if role is Role.SILO else "admin"
                raise InputError(f"this invitation is for the role {role}; use `fedkg {command} join`")
            if identity:
                self._check_new_silo(invited.name, Identity(identity), signing_request, proof)
            subject = Subject(invited.name, role, invited.enrolment)
            self._db.run("DELETE FROM invitations WHERE enrolment = ?", invited.enrolment)
            self._db.run(
                "REPLACE INTO members VALUES (?, ?, ?, ?, ?, 0)",
                *(subject.name, role, subject.enrolment, identity, Standing.APPROVED),
            )
            fingerprint = Identity(identity).fingerprint if identity else None
            self._home.journal.append("enrol", name=subject.name, role=role, fingerprint=fingerprint)
            certificate = self.renew(subject, signing_request)
            self.check_in(subject, certificate.issuer, "")
            return certificate

    def _check_new_silo(self, name: str, identity: Identity, signing_request: str, proof: bytes) -> None:
        identity.verify(proof, enrolment_statement(signing_request))
        others = {key: other for other, key in self.silos().items() if other != name}
        if identity in others:
            raise RefusedError(f"this silo's key is already enrolled as {others[identity]}")
        if len(others) >= MAX_SILOS:
            raise RefusedError(f"a federation holds at most {MAX_SILOS} silos")

    def renew(self, subject: Subject, signing_request: str) -> Certificate:
        if subject == OWNER:
            # Or a stolen key of the previous authority would buy a lasting certificate from the new one.
            raise RefusedError("the owner's certificate is not renewed")
        lifetime = self._home.settings.certificate_lifetime
        certificate = self._home.authority.issue_client(signing_request, subject, lifetime)
        self._db.run(
            "UPDATE members SET expires = ? WHERE name = ?", certificate.expires.timestamp(), subject.name
        )
        return certificate

    def check_in(self, member: Subject, issuer: str, approved_address: str) -> None:
        """Records whose certificate the member has used, and whether it will follow the announced move."""
        approved = approved_address if approved_address == self._home.announced_address else None
        row = member.name, issuer, approved
        if not self._db.run(
            "SELECT 1 FROM check_ins WHERE (name, issuer, approved_address) IS (?, ?, ?)", *row
        ):
            self._db.run("REPLACE INTO check_ins VALUES (?, ?, ?)", *row)

    def check_issuer(self, caller: Subject, issuer: str) -> None:
        if issuer not in self._home.authorities.names:
            raise RefusedError(
                f"the certificate of {caller.name} is from a retired authority; "
                f"ask an admin for `fedkg admin invite {caller.name}`, and join with that"
            )

    def set_standing(self, name: str, standing: Standing, *, by: str) -> None:
        """Revoking also withdraws an unused invitation."""
        with self._db.transaction():
            changed = self._db.run(
                "UPDATE members SET standing = ? WHERE name = ? RETURNING 1", standing, name
            )
            if standing is Standing.REVOKED:
                changed += self._db.run("DELETE FROM invitations WHERE name = ? RETURNING 1", name)
            if not changed:
                raise InputError(f"there is no member {name!r}; `fedkg admin silos` lists them")
            self._home.journal.append(standing.value, name=name, by=by)
