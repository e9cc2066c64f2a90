"""The admin's commands that make jobs: now, at a time, or by cron."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg.errors import InputError
from fedkg_cli import job_options as job
from fedkg_cli.admin.connection import connect
from fedkg_cli.admin.jobs import as_record, follow, guarantee_text
from fedkg_cli.display import (
    AsJson,
    moment_text,
    next_step,
    note,
    print_json,
    print_records,
    print_table,
    printable,
)
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions
    from fedkg_proto import fedkg_pb2 as wire

app = typer.Typer()


@app.command()
@job.takes_settings
@reads_tables
def submit(
    task: job.TaskName,
    catalog: Annotated[str | None, typer.Option(help="poi: the public catalogue of places.")] = None,
    dataset: Annotated[
        str | None, typer.Option(help="The silos' name for the data. Default: the task's.")
    ] = None,
    epsilon: Annotated[
        float | None,
        typer.Option(help="The privacy budget of one job. Default: 4 or, with --for, the most that fits."),
    ] = None,
    delta: float = 1e-6,
    period: Annotated[
        str | None,
        typer.Option(help="Read only this period: 2026, 2026-Q3, 2026-07, or last-month, -quarter or -year."),
    ] = None,
    start_from: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="JOB|latest|none",
            help="Add to an earlier job's model. Default: latest with --cron.",
        ),
    ] = None,
    deadline: Annotated[float, typer.Option(metavar="SECONDS", help="How long a silo may be silent.")] = 120,
    least_cohort: Annotated[int | None, typer.Option(help="The fewest silos. Default: c + 2.")] = None,
    colluders: Annotated[
        int | None, typer.Option(help="c. Default: a third of the roster, or more if a silo asks.")
    ] = None,
    max_units: Annotated[
        int, typer.Option(help="A bound on all silos' users or series together.")
    ] = 100_000_000,
    groups: Annotated[
        int, typer.Option(help="Deal the users or series into groups, and take one a step.")
    ] = 1,
    seed: job.Seed = 0,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Start then, as in 2030-01-31T22:00+01:00.")
    ] = None,
    cron: Annotated[str | None, typer.Option(help='Repeat, as in "0 2 * * mon".')] = None,
    span: Annotated[
        str | None, typer.Option("--for", metavar="SPAN", help="End --cron after, say, 90d, 8w, 24m or 2y.")
    ] = None,
    zone: Annotated[str, typer.Option(help="The time zone of --cron.")] = "UTC",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, noise and budget only.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Stay and show progress.")] = False,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
    *,
    settings: dict[str, Any],
    options: "ReadOptions",
) -> None:
    """Queue a job."""
    from fedkg.engine.spec import JobRequest
    from fedkg.task.registry import get_task
    from fedkg_proto import fedkg_pb2 as wire

    if cron and (at or watch):
        raise InputError("--cron goes with neither --at nor --watch")
    if span is not None and not (cron and span):
        raise InputError("--for goes with --cron, and needs a span such as 24m")
    # On its own, a small job would replace a good model with a worse one.
    start_from = start_from or ("latest" if cron else "none")
    # A reader option that is also one of the task's settings, such as a frequency, sets both.
    given = (options.model_extra or {}).items()
    settings |= {key: value for key, value in given if key in get_task(task).settings_class.model_fields}
    choices: dict[str, Any] = {
        "task": task,
        "dataset": dataset,
        "period": period,
        "delta": delta,
        "settings": settings,
        "start_from": None if start_from == "none" else start_from,
        "deadline_s": deadline,
        "least_cohort": least_cohort,
        "colluders": colluders,
        "max_units": max_units,
        "groups": groups,
        "seed": seed,
    }
    request = JobRequest.parse(choices | ({} if epsilon is None else {"epsilon": epsilon}), "the job")
    request.task_settings()
    named = request.at(datetime.fromisoformat(at) if at and _moment(at) else datetime.now(UTC))
    if cron and period and named.period == period:
        raise InputError(
            "with --cron, each run needs a period of its own: last-month, last-quarter or last-year"
        )
    request = request if cron else named
    if (catalog is None) != (get_task(task).public_file is None):
        raise InputError(f"a {task} job {'takes no --catalog' if catalog else 'needs --catalog FILE'}")
    public = get_task(task).pack_public(catalog, options) if catalog else b""
    message = wire.SubmitRequest(
        request=request.model_dump_json(),
        dry_run=dry_run,
        not_before=_moment(at),
        cron=cron or "",
        timezone=zone,
        span=span or "",
        plan_epsilon=bool(span) and epsilon is None,
    )
    with connect(home) as client:
        message.public = client.upload(public)
        submission = client.call(client.stub.Submit, message, timeout=600)
        if as_json:
            print_json(as_record(submission))
        else:
            _print_plan(
                submission, dry_run, "schedule" if cron else "job", says_start=dry_run or start_from != "none"
            )
        if watch and not dry_run:
            follow(client, submission.number)
        elif not dry_run:
            next_step(command(home, "admin schedule" if cron else f"admin watch {submission.number}"))


def _moment(text: str | None) -> float:
    try:
        moment = datetime.fromisoformat(text or "1970-01-01T00:00Z")
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise InputError(f"--at {text}: write the time with its offset, as in 2030-01-31T22:00+01:00")
    return moment.timestamp()


def _print_plan(submission: "wire.Submission", dry_run: bool, kind: str, *, says_start: bool) -> None:
    opening = "A job would cost" if dry_run else f"Queued {kind} {submission.number}:"
    print(opening, guarantee_text(submission.planned))
    if submission.runs:
        print(
            f"That is for each of {submission.runs:,} runs, the last at {moment_text(submission.last_run)}."
        )
    if says_start and not submission.expected_errors:
        print(f"As things stand, it starts {printable(submission.start)}.")
    if submission.model != submission.planned:
        print("With the jobs that it descends from, its model has", guarantee_text(submission.model))
    if dry_run:
        print_table(
            ["stage", "rounds", "steps", "share of budget", "noise multiplier", "bytes a release"],
            [
                [s.name, s.rounds, s.steps, s.budget_share, s.noise_multiplier, s.release_bytes]
                for s in submission.stages
            ],
        )
        if submission.expected_errors:
            print("The errors to expect (95%), if every silo takes part and no step is lost:")
        for line in submission.expected_errors:
            print(" ", printable(line))
        for budget in submission.budgets:
            print(f"The yearly limit of {budget.silo} has room for {budget.runs_left} like it now.")
    for text in submission.notes:
        print(printable(text))


@app.command()
def schedule(
    remove: Annotated[int | None, typer.Option(min=1, max=2**31, help="End this schedule.")] = None,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """List the repeating jobs, and how many of their runs the silos can pay for."""
    from fedkg_proto import fedkg_pb2 as wire

    with connect(home) as client:
        if remove:
            client.call(client.stub.Unschedule, wire.ScheduleChoice(number=remove))
            note(f"Removed schedule {remove}.")
        schedules = client.call(client.stub.ListSchedules, wire.Empty()).schedules
    records = [
        as_record(each)
        | {"next_run": moment_text(each.next_run), "ends": moment_text(each.ends) if each.ends else None}
        for each in schedules
    ]
    print_records(
        records, as_json, none=f"No schedules. Next: {command(home, 'admin submit TASK --cron WHEN')}"
    )
