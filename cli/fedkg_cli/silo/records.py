"""The operator's commands for the ledger, backups, job approval and the audit log."""

from pathlib import Path
from typing import Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.display import AsJson, EarlierHeads, next_step, note, print_audit, print_json, print_records
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command
from fedkg_cli.passphrase import PassphraseFile, for_backup, for_restore, note_backup

app = typer.Typer()

_ID_LENGTH = 16


@app.command()
def budget(
    jobs: Annotated[bool, typer.Option("--jobs", help="List the jobs, with their dates, instead.")] = False,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Show how many users or series can pay for how many more jobs. Keep it inside the silo."""
    from dataclasses import asdict

    from fedkg_silo.budget import budgets, charges_in_words, in_words, job_costs
    from fedkg_silo.home import Home

    silo = Home(home / "silo")
    if jobs:
        records = [asdict(each) for each in job_costs(silo)]
        shown = records if as_json else [each | {"delta": f"{each['delta']:g}"} for each in records]
        print_records(shown, as_json, none="None yet.")
    elif as_json:
        print_json([asdict(each) for each in budgets(silo)])
    else:
        print("\n\n".join("\n".join(in_words(each)) for each in budgets(silo)) or "No data is registered.")
    for words in charges_in_words(silo):
        note(words)


@app.command()
def backup(file: Path, passphrase_file: PassphraseFile = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Write the silo's keys, policy, ledger and shared models to one encrypted file. Safe while running."""
    passphrase = for_backup(passphrase_file, home, "silo")
    from fedkg_silo.backup import back_up
    from fedkg_silo.home import Home

    back_up(Home(home / "silo"), file, passphrase)
    note_backup(file, passphrase)
    next_step(f"fedkg silo restore {file} --passphrase-file FILE", "To use it, once this silo is gone")


@app.command()
def restore(file: Path, passphrase_file: PassphraseFile = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Rebuild a silo from a backup. Its peers then tell it what it has spent since."""
    passphrase = for_restore(passphrase_file, file, home)
    from fedkg_silo import backup

    for number in backup.restore(file, home / "silo", passphrase):
        note(f"Job {number} was under way at the backup, and counts as wholly spent.")
    note("Restored. At its next job, the silo is charged for the jobs that it joined after the backup.")
    note("First repeat every `silo forget` and `silo trust --remove`, and every policy change, since then.")
    next_step(command(home, "silo doctor"))
    next_step(command(home, "silo run"), "Then, with the old agent stopped for good")


@app.command()
def approve(
    job_id: Annotated[str | None, typer.Argument(metavar="ID", help="From the list. Default: list.")] = None,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """List the jobs that wait for approval under `approve_jobs`, or approve one."""
    from fedkg_silo.home import Home

    silo = Home(home / "silo")
    decisions = silo.registry.now()
    # Jobs are approved by hash, since the coordinator could give two jobs the same number.
    waiting = {
        job[:_ID_LENGTH]: offer for job, offer in decisions.offers.items() if job not in decisions.approved
    }
    if job_id is None:
        records = [
            {"id": i, "job": o["number"], "dataset": o["dataset"], "privacy": o["privacy"]}
            for i, o in waiting.items()
        ]
        print_records(records, as_json, none="No job waits for approval.")
        if records:
            next_step(command(home, "silo approve ID"))
    elif offer := waiting.get(job_id.lower()):
        silo.journal.append("approve", job=offer["job"])
        note(f"Approved job {offer['number']}: {offer['privacy']}")
    else:
        raise InputError(f"no job with the id {job_id!r} waits; `fedkg silo approve` lists them")


@app.command()
def audit(heads: EarlierHeads = None, as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """Verify the silo's audit log and print its head; with --json, every entry."""
    from fedkg_silo.home import Home

    print_audit(Home(home / "silo").journal.entries(), heads or [], as_json)


@app.command()
def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("silo-report.html"),
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Write one page with the silo's gain from joining, and a statement for its privacy officer."""
    from fedkg.storage.files import write_private
    from fedkg_silo.home import Home
    from fedkg_silo.report import render

    write_private(out, render(Home(home / "silo")))
    note(f"Wrote {out}. It holds figures from the silo's data, so only you can read it.")
