"""How a silo's or an admin's machine is told of the coordinator's new address."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg_cli.display import note

if TYPE_CHECKING:
    from fedkg.transport.credentials import Credentials

NewAddress = Annotated[
    str,
    typer.Argument(metavar="HOST:PORT", help="The new address, as the coordinator's admin gave it to you."),
]
InvitationAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The coordinator's address, if it has moved since.")
]


def read_invitation(path: Path, address: str | None) -> "Credentials":
    from fedkg.transport.credentials import Credentials

    invitation = Credentials.read(path)
    return invitation if address is None else invitation.changed(address=address)


def approve_address(path: Path, address: str, proxy: str | None) -> None:
    from fedkg.transport.member import approve_move

    credentials = approve_move(path, address, proxy=proxy)
    if credentials.address == address:
        note(f"The coordinator's address is {address}.")
    else:
        note(f"Approved {address}. It is dialled whenever {credentials.address} does not answer.")
    if credentials.announced_address not in (None, address):
        note(f"The coordinator has announced another address: {credentials.announced_address}.")
