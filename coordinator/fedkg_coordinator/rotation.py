"""Replacing the certificate authority, while the coordinator runs or not."""

import time
from datetime import UTC, datetime

from fedkg.errors import InputError
from fedkg_coordinator.authorities import Authorities
from fedkg_coordinator.home import Home
from fedkg_coordinator.roster import Standing
from fedkg_crypto.certificates import Authority


def begin(home: Home, *, by: str) -> None:
    # The store's write lock also keeps two processes from replacing the file at once.
    with home.database.transaction():
        if home.authorities.rotating:
            raise InputError("a rotation is under way; `fedkg coordinator status` says whom it waits for")
        new = Authority.generate()
        home.journal.append("rotate", authority=new.certificate.name, by=by)
        Authorities.of(new, home.authority).write(home.folder)


def left_behind(home: Home) -> list[str]:
    """Members and invitations that are still valid, and would need a new invitation after retirement."""
    if not home.authorities.rotating:
        return []
    rows = home.database.run(
        """
        SELECT name FROM members LEFT JOIN check_ins USING (name)
        WHERE issuer IS NOT ?1 AND expires > ?2 AND standing != ?3
        UNION SELECT name FROM invitations WHERE issuer IS NOT ?1 AND expires > ?2
        """,
        home.authority.certificate.name,
        time.time(),
        Standing.REVOKED,
    )
    return sorted(row["name"] for row in rows)


def retire(home: Home, *, by: str) -> list[str]:
    """Deletes the previous authority's key, and ends its certificates. Gives those who are left behind."""
    with home.database.transaction():
        if not home.authorities.rotating:
            raise InputError("there is no previous authority; `fedkg coordinator rotate` begins a rotation")
        behind = left_behind(home)
        home.journal.append("retire", authority=home.authorities.names[1], left_behind=behind, by=by)
        Authorities.of(home.authority).write(home.folder)
    return behind


def retire_if_due(home: Home) -> bool:
    """Once nobody needs the previous authority, or it has expired."""

    def due() -> bool:
        now = home.authorities
        return now.rotating and (now.serving.certificate.expires < datetime.now(UTC) or not left_behind(home))

    if not due():
        return False
    with home.database.transaction():
        if still_due := due():
            retire(home, by="coordinator")
    return still_due
