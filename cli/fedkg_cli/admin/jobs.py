"""The admin's commands for jobs that exist."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg.errors import JobError, UnreachableError
from fedkg_cli.admin.connection import connect
from fedkg_cli.display import AsJson, next_step, note, print_json, print_table, printable, progress_bar
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from fedkg.transport.client import Client
    from fedkg_proto import fedkg_pb2 as wire

app = typer.Typer()

JobNumber = Annotated[int, typer.Argument(metavar="JOB", min=1, max=2**31)]
AnyJob = Annotated[int | None, typer.Argument(metavar="JOB", min=1, max=2**31)]


def as_record(message: "Message") -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def guarantee_text(planned: "wire.Guarantee", spent: float | None = None) -> str:
    from fedkg.privacy.guarantee import Guarantee

    text = str(Guarantee(**as_record(planned)))
    return text if spent is None else text.replace("epsilon ", f"epsilon {spent:.2f} of ", 1)


def _lost_text(job: "wire.Job") -> str:
    return f"{job.steps_lost} ({job.lost_share:.1%} of the budget)" if job.lost_share else str(job.steps_lost)


def _wait_text(wait: "wire.Wait") -> str:
    waited, left = (timedelta(seconds=seconds) for seconds in (wait.waited_s, wait.left_s))
    return (
        f"waiting {waited} for {wait.silo}, which is {'working' if wait.working else 'silent'} ({left} left)"
    )


def _state_text(job: "wire.Job") -> str:
    return ", ".join([f"{job.state} {job.why}".strip(), *map(_wait_text, job.waits)])


def _listed(client: "Client", number: int | None) -> "list[wire.Job]":
    from fedkg_proto import fedkg_pb2 as wire

    return list(client.call(client.stub.ListJobs, wire.JobChoice(number=number or 0)).jobs)


@app.command()
def jobs(number: AnyJob = None, as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """List the latest jobs and why any is waiting; for one job, also who took part."""
    with connect(home) as client:
        found = _listed(client, number)
    if as_json:
        print_json([as_record(job) for job in found])
    elif not found:
        note(f"No jobs. Next: {command(home, 'admin submit TASK')}")
    else:
        print_table(
            ["job", "data set", "steps", "lost", "privacy spent", "model with ancestors", "state"],
            [
                [
                    *(job.number, job.dataset, f"{job.steps_done}/{job.steps}", _lost_text(job)),
                    guarantee_text(job.planned, job.epsilon_spent),
                    f"epsilon {job.model.epsilon:.2f}, c = {job.model.colluders}",
                    _state_text(job),
                ]
                for job in found
            ],
        )
        if number and found[0].attendance:
            print()
            rows = [[each.silo, each.steps, each.absence] for each in found[0].attendance]
            print_table(["silo", "steps", "last left out because"], rows)


@app.command()
def watch(number: AnyJob = None, home: HomeFolder = DEFAULT_HOME) -> None:
    """Show a job's progress until it ends. Default: the newest job."""
    with connect(home) as client:
        number = number or max((job.number for job in _listed(client, None)), default=1)
        follow(client, number)
    next_step(command(home, f"admin report {number}"))


def follow(client: "Client", number: int, *, check: Callable[[], None] = lambda: None) -> None:
    """Outlasts a restart of the coordinator. `check` may raise to give up."""
    [job], reported = _listed(client, number), ""
    minutes_reported: dict[str, int] = {}
    with progress_bar() as progress:
        while True:
            lost = f", {job.steps_lost} lost" if job.steps_lost else ""
            doing = job.stage if job.state == "running" else job.state
            progress(
                job.steps_done, job.steps, f"{doing}{lost}, {guarantee_text(job.planned, job.epsilon_spent)}"
            )
            if job.why and job.why != reported:
                reported = job.why
                note(printable(f"Job {number} is {job.state} {job.why}"))
            for wait in job.waits:
                # A silo's first wait, and then each minute of a long one.
                minutes = wait.waited_s // 60
                if wait.silo not in minutes_reported or 0 < minutes != minutes_reported[wait.silo]:
                    note(printable(f"Job {number} is {_wait_text(wait)}"))
                minutes_reported[wait.silo] = minutes
            check()
            if job.state in ("finished", "cancelled", "failed"):
                break
            time.sleep(0.3)
            with suppress(UnreachableError):
                client.keep_current()
                [job] = _listed(client, number)
    note(f"Job {number} took {job.steps_done} of {job.steps} steps, and lost {_lost_text(job)}.")
    if job.state != "finished":
        raise JobError(f"job {number} {job.state}: {job.why}")


def _steer(home: Path, number: int, action: str, then: str) -> None:
    from fedkg_proto import fedkg_pb2 as wire

    with connect(home) as client:
        job = client.call(client.stub.Steer, wire.SteerRequest(number=number, action=action))
    note(f"Job {number} is {job.state}.")
    next_step(command(home, f"admin {then} {number}"))


@app.command()
def pause(number: JobNumber, home: HomeFolder = DEFAULT_HOME) -> None:
    """Stop a job after the step under way. Its budget stays reserved."""
    _steer(home, number, "pause", then="resume")


@app.command()
def resume(number: JobNumber, home: HomeFolder = DEFAULT_HOME) -> None:
    """Queue a paused job again. It may lose another tenth of its budget before it pauses itself."""
    _steer(home, number, "resume", then="watch")


@app.command()
def cancel(number: JobNumber, home: HomeFolder = DEFAULT_HOME) -> None:
    """End a job after the step under way. Silos get back what they never sent."""
    _steer(home, number, "cancel", then="jobs")


@app.command()
def report(
    number: JobNumber,
    out: Annotated[Path | None, typer.Option(help="Default: job-JOB.html")] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a statistics job's answer as CSV.")
    ] = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Write a job's HTML report. It holds only what was released."""
    from fedkg.storage.files import write_private
    from fedkg_proto import fedkg_pb2 as wire

    wanted = [(csv, True)] if csv else []
    with connect(home) as client:
        for path, as_csv in [*wanted, (out or Path(f"job-{number}.html"), False)]:
            blob = client.call(client.stub.MakeReport, wire.JobChoice(number=number, csv=as_csv), timeout=600)
            write_private(path, client.fetch(blob.digest).decode())
            note(f"Wrote {path}")
