"""The admin's commands for membership and the audit log."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.admin.connection import connect, proxy
from fedkg_cli.display import AsJson, EarlierHeads, moment_text, next_step, note, print_audit, print_records
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command
from fedkg_cli.move import InvitationAddress, NewAddress, approve_address, read_invitation

app = typer.Typer()


@app.command()
def invite(
    name: str,
    role: Annotated[str, typer.Option(help="silo, viewer or admin.")] = "silo",
    out: Annotated[Path | None, typer.Option(help="Default: NAME.invitation")] = None,
    valid_hours: Annotated[float, typer.Option(min=0, max=168)] = 24,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Write a single-use invitation. Inviting a known name lets it enrol again."""
    from fedkg_coordinator import admin

    with connect(home) as client:
        invitation = admin.invite(client, name, role, timedelta(hours=valid_hours))
    out = out or Path(f"{name}.invitation")
    invitation.write(out)
    note(f"Wrote {out}. Hand it over privately: whoever holds it can enrol as {name}, once.")
    joining = f"silo join {out.name} --data FILE" if role == "silo" else f"admin join {out.name}"
    next_step(f"fedkg {joining}", f"Next, at {name}")


@app.command()
def join(invitation: Path, address: InvitationAddress = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Enrol this machine as an admin or viewer."""
    from fedkg_coordinator import admin

    subject = admin.join(home / "admin", read_invitation(invitation, address), proxy=proxy())
    note(f"Enrolled as {subject.name}, {subject.role}.")
    next_step(command(home, "admin jobs"))


@app.command()
def move(address: NewAddress, home: HomeFolder = DEFAULT_HOME) -> None:
    """Approve the coordinator's new address on this machine, before or after it moves."""
    from fedkg_coordinator.admin import CREDENTIALS

    if not (path := home / "admin" / CREDENTIALS).exists():
        raise InputError(f"no admin has joined in {home}; a coordinator moves by `fedkg coordinator move`")
    approve_address(path, address, proxy())


@app.command()
def silos(as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """List the members."""
    from fedkg_crypto.identity import Identity
    from fedkg_proto import fedkg_pb2 as wire

    with connect(home) as client:
        members = client.call(client.stub.ListMembers, wire.Empty()).members
    records = [
        {
            "name": member.name,
            "role": member.role,
            "standing": member.standing,
            "connected": member.connected if member.identity else None,
            "certificate_expires": moment_text(member.certificate_expires),
            "fingerprint": Identity(member.identity).fingerprint if member.identity else None,
        }
        for member in members
    ]
    print_records(records, as_json, none=f"Nobody has joined. Next: {command(home, 'admin invite NAME')}")


def _set_standing(home: Path, names: list[str], *, approved: bool) -> None:
    from fedkg_proto import fedkg_pb2 as wire

    with connect(home) as client:
        for name in names:
            client.call(client.stub.SetStanding, wire.StandingRequest(name=name, approved=approved))
            note(f"{'Approved' if approved else 'Revoked'} {name}.")


@app.command()
def approve(names: list[str], home: HomeFolder = DEFAULT_HOME) -> None:
    """Confirm members after a restore, or undo a revocation."""
    _set_standing(home, names, approved=True)
    next_step(command(home, "admin jobs"))


@app.command()
def revoke(names: list[str], home: HomeFolder = DEFAULT_HOME) -> None:
    """Refuse members from their next call on, and withdraw their invitations."""
    _set_standing(home, names, approved=False)
    next_step("fedkg silo trust --remove FINGERPRINT", "Next, at every other silo")


@app.command()
def audit(heads: EarlierHeads = None, as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """Verify the coordinator's audit log and print its head; with --json, every entry."""
    from fedkg.storage.journal import Entry
    from fedkg_proto import fedkg_pb2 as wire

    def entries() -> Iterator[Entry]:
        after = 0
        while page := client.call(client.stub.ReadAudit, wire.AuditRequest(after=after)).entries:
            yield from (Entry(entry.number, entry.event, entry.body, entry.hash) for entry in page)
            after = page[-1].number

    with connect(home) as client:
        print_audit(entries(), heads or [], as_json)
