"""`fedkg coordinator`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.display import AsJson, moment_text, next_step, note, print_fields
from fedkg_cli.failure import then_exit_at_once
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, MetricsAddress, command
from fedkg_cli.passphrase import PassphraseFile, for_backup, for_restore, note_backup

if TYPE_CHECKING:
    from fedkg_coordinator.home import Home

app = typer.Typer(help="Set up and run the coordinator.", no_args_is_help=True)


@app.command()
def init(
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where silos will dial.")
    ] = "localhost:8443",
    also: Annotated[list[str] | None, typer.Option(metavar="HOST", help="Another name or IP for it.")] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if elsewhere.")
    ] = None,
    certificate_lifetime: Annotated[int, typer.Option(metavar="SECONDS")] = 30 * 86_400,
    if_new: Annotated[
        bool, typer.Option("--if-new", help="Succeed, changing nothing, if it is set up.")
    ] = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Make the certificate authority, the settings and the store."""
    from fedkg_coordinator.home import SETTINGS, Home
    from fedkg_coordinator.settings import CoordinatorSettings

    folder = home / "coordinator"
    if not (if_new and (folder / SETTINGS).exists()):
        given = {"address": address, "other_names": also or [], "listen": listen}
        Home.create(
            folder, CoordinatorSettings.parse(given | {"certificate_lifetime_s": certificate_lifetime})
        )
    note(f"The coordinator's state is in {folder}")
    next_step(command(home, "coordinator run"))
    next_step(command(home, "admin invite NAME"), "Then, for each silo")


@app.command()
def run(metrics: MetricsAddress = "127.0.0.1:9464", home: HomeFolder = DEFAULT_HOME) -> None:
    """Serve silos and admins, and run the jobs."""
    from fedkg.service.logs import service_log
    from fedkg_coordinator.home import Home

    with then_exit_at_once(), service_log():
        state = Home(home / "coordinator")
        from fedkg_coordinator import server

        server.run(state, metrics)


@app.command()
def backup(file: Path, passphrase_file: PassphraseFile = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Write everything, the authority's key included, to one encrypted file. Safe while running."""
    passphrase = for_backup(passphrase_file, home, "coordinator")
    from fedkg_coordinator.backup import back_up
    from fedkg_coordinator.home import Home

    back_up(Home(home / "coordinator"), file, passphrase)
    note_backup(file, passphrase)
    next_step(f"fedkg coordinator restore {file} --passphrase-file FILE", "To use it, on an empty machine")


@app.command()
def restore(file: Path, passphrase_file: PassphraseFile = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Rebuild a coordinator. Unless the file is a hand-over, jobs are paused and members unconfirmed."""
    from fedkg.storage.archive import is_encrypted

    passphrase = for_restore(passphrase_file, file, home) if is_encrypted(file) else None
    from fedkg_coordinator import backup
    from fedkg_coordinator.home import Home

    if backup.restore(file, home / "coordinator", passphrase):
        note(f"Members stay approved, and jobs go on. Delete {file}, so that it is not used twice.")
        next_step(command(home, "coordinator run"))
        return
    _after_holding(home)
    if Home(home / "coordinator").authorities.rotating:
        note("It was taken during a rotation. If that has since ended, members trust only the new authority.")
        next_step(command(home, "coordinator rotate --retire"), "In that case")


def _after_holding(home: Path) -> None:
    next_step(command(home, "coordinator run"))
    next_step(command(home, "admin approve NAME..."), "Then, for those who still belong")
    next_step(command(home, "admin resume JOB"), "Then")


@app.command()
def move(
    address: Annotated[
        str | None, typer.Argument(metavar="[HOST:PORT]", help="The address to announce.")
    ] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Take the address at the next start.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Withdraw the announcement.")] = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Announce a new address, for members to approve. Safe while running."""
    from fedkg_coordinator import moving
    from fedkg_coordinator.admin import OWNER
    from fedkg_coordinator.home import Home

    if (address is not None) + finish + cancel != 1:
        raise InputError("give one of HOST:PORT, --finish and --cancel")
    state = Home(home / "coordinator")
    if finish:
        moving.finish(state, by=OWNER.name)
        _note_move(state)
        next_step(command(home, "coordinator run"), "Next, stop the coordinator, and")
        return
    moving.announce(state, address, by=OWNER.name)
    if address:
        next_step(f"fedkg silo move {address}", "Next, at each silo")
        next_step(f"fedkg admin move {address}", "And on each admin's machine")
        next_step(command(home, "coordinator status"), "To see who has")
        next_step(command(home, "coordinator move --finish"), "Then, to stay on this machine")
        next_step(command(home, "coordinator hand-over FILE"), "Or, to go to another")


def _note_move(state: "Home") -> None:
    from fedkg_coordinator.moving import left_behind

    if behind := left_behind(state):
        note(f"These are cut off until they approve {state.announced_address}: {', '.join(behind)}.")


@app.command()
def hand_over(
    file: Annotated[Path | None, typer.Argument(help="Where to write it.")] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Let this folder run again, as after a restore.")
    ] = False,
    passphrase_file: PassphraseFile = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Write a stopped coordinator to a file from which another machine carries on. This one runs no more."""
    from fedkg_coordinator import backup
    from fedkg_coordinator.home import Home

    if (file is not None) == undo:
        raise InputError("give either FILE or --undo")
    state = Home(home / "coordinator")
    if file is None:
        backup.take_back(state)
        _after_holding(home)
        return
    passphrase = for_backup(passphrase_file, home, "coordinator")
    settings = backup.hand_over(state, file, passphrase)
    note_backup(file, passphrase)
    _note_move(state)
    next_step(
        f"fedkg coordinator restore {file.name} --passphrase-file FILE",
        f"Next, within a day, on the machine at {settings.address}",
    )


@app.command()
def rotate(
    retire: Annotated[
        bool, typer.Option("--retire", help="End the overlap now. Those left behind need new invitations.")
    ] = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Replace the certificate authority. Safe while running: members renew by themselves."""
    from fedkg_coordinator import rotation
    from fedkg_coordinator.admin import OWNER
    from fedkg_coordinator.home import Home

    state = Home(home / "coordinator")
    if retire:
        for name in rotation.retire(state, by=OWNER.name):
            next_step(command(home, f"admin invite {name}"), f"{name} is cut off until")
    else:
        rotation.begin(state, by=OWNER.name)
        note("The previous authority is retired once every member has renewed or expired.")
        next_step(command(home, "coordinator status"), "To see who has")
    next_step(command(home, "coordinator backup FILE"), "Earlier backups are of no use after that, so")


@app.command()
def status(as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """Show the address and the authority, and whom a move or a rotation waits for."""
    from fedkg_coordinator import moving, rotation
    from fedkg_coordinator.home import Home

    state = Home(home / "coordinator")
    record = {
        "address": state.settings.address,
        "announced_address": state.announced_address,
        "yet_to_approve": moving.left_behind(state),
        "handed_over": state.handed_over_at is not None,
        "authority_expires": moment_text(state.authorities.serving.certificate.expires.timestamp()),
        "rotating": state.authorities.rotating,
        "yet_to_renew": rotation.left_behind(state),
    }
    print_fields(record, as_json)
