"""The operator's commands for the ledger, job approval and the audit log."""

from typing import Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.display import AsJson, EarlierHeads, next_step, note, print_audit, print_records
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command

app = typer.Typer()

_ID_LENGTH = 16


@app.command()
def budget(
    jobs: Annotated[bool, typer.Option("--jobs", help="List each job's part instead.")] = False,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Show the privacy budget that each data set has spent and has left."""
    from dataclasses import asdict

    from fedkg_silo.budget import budgets, job_costs
    from fedkg_silo.home import Home

    silo = Home(home / "silo")
    records = [asdict(each) for each in (job_costs(silo) if jobs else budgets(silo))]
    print_records(
        records if as_json else [r | {"delta": f"{r['delta']:g}"} for r in records], as_json, none="None yet."
    )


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
