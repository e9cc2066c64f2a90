"""`fedkg coordinator`."""

from pathlib import Path
from typing import Annotated

import typer

from fedkg_cli.display import next_step, note
from fedkg_cli.failure import then_exit_at_once
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, MetricsAddress, command
from fedkg_cli.passphrase import PassphraseFile, for_backup, for_restore, note_backup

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
    from fedkg_coordinator.backup import back_up
    from fedkg_coordinator.home import Home

    state, passphrase = Home(home / "coordinator"), for_backup(passphrase_file, home)
    back_up(state, file, passphrase)
    note_backup(file, passphrase)
    next_step(f"fedkg coordinator restore {file} --passphrase-file FILE", "To use it, on an empty machine")


@app.command()
def restore(file: Path, passphrase_file: PassphraseFile = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Rebuild a coordinator from a backup, with its jobs paused and its members unconfirmed."""
    from fedkg.storage.archive import is_encrypted
    from fedkg_coordinator import backup

    passphrase = for_restore(passphrase_file, file, home) if is_encrypted(file) else None
    backup.restore(file, home / "coordinator", passphrase)
    next_step(command(home, "coordinator run"))
    next_step(command(home, "admin approve NAME..."), "Then, for those who still belong")
    next_step(command(home, "admin resume JOB"), "Then")
