"""`silo join` and `silo trust`: what an operator does before the agent runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedkg.errors import InputError
from fedkg.storage.files import write_private
from fedkg.transport.credentials import Credentials
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.identity import IdentityKey, parse_fingerprint
from fedkg_silo.home import Home
from fedkg_silo.policy import Policy


def join(folder: Path, invitation: Credentials, policy: Mapping[str, Any]) -> Home:
    """Joining again keeps the ledger, the policy, and the identity key unless that was lost."""
    from fedkg.transport.client import enrol  # Loads gRPC, which `silo trust` does not need.

    if not folder.exists() or not any(folder.iterdir()):
        first_policy, key = Policy.parse(policy, "--policy"), IdentityKey.generate()
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        Home.create(folder, first_policy, key, enrol(invitation, key, proxy=first_policy.proxy))
        return Home(folder)
    home = Home(folder)
    if policy:
        raise InputError(f"this silo already has a policy; edit {home.policy_path}")
    if not home.identity_path.exists():
        write_private(home.identity_path, IdentityKey.generate().to_pem())
    enrol(invitation, home.identity_key, proxy=home.policy.proxy).write(home.credentials_path)
    home.journal.append(
        "enrol", address=invitation.address, fingerprint=home.identity_key.identity.fingerprint
    )
    return home


def change_trust(home: Home, entries: Sequence[str], *, remove: bool) -> None:
    """Each entry is a fingerprint or `name=fingerprint`, or to `remove`, a name.

    One bad entry changes nothing.
    """
    if remove:
        entries = [each for entry in entries for each in _trusted_as(home, entry)]
    named = (entry.rpartition("=") for entry in entries)
    try:
        names = {parse_fingerprint(fingerprint): name.strip() for name, _, fingerprint in named}
    except SecurityError as error:
        raise InputError(str(error)) from None
    names.pop(home.identity_key.identity.fingerprint, None)
    with home.database.transaction():
        if remove and (unknown := names.keys() - home.registry.now().trusted.keys()):
            raise InputError(f"{min(unknown)} is not among the trusted fingerprints")
        for fingerprint, name in names.items():
            home.journal.append("distrust" if remove else "trust", fingerprint=fingerprint, name=name)


def _trusted_as(home: Home, entry: str) -> list[str]:
    """Every key that has this name, since a silo that lost its key has two. Else the entry, as it is."""
    trusted = home.registry.now().trusted
    if found := [f"{name}={key}" for key, name in trusted.items() if name and name == entry.strip()]:
        return found
    try:
        parse_fingerprint(entry.rpartition("=")[2])
    except SecurityError:
        raise InputError(
            f"{entry!r:.80} is not a fingerprint, nor a name that `fedkg silo trust` lists"
        ) from None
    return [entry]
