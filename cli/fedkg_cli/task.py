"""`fedkg task`."""

from pathlib import Path
from typing import Annotated

import typer

from fedkg.errors import InputError
from fedkg_cli.display import AsJson, next_step, note, print_records
from fedkg_cli.job_options import TaskName

app = typer.Typer(help="Write, check and list tasks of your own.", no_args_is_help=True)


@app.command()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The task's name, as in churn.")],
    out: Annotated[Path | None, typer.Option(help="A new or empty folder. Default: ./NAME.")] = None,
) -> None:
    """Write a package with a working model, ready to be edited and installed."""
    import shlex

    from fedkg_cli.task_template import write_package

    folder = out or Path(name)
    note(f"Wrote the task {name}. Its columns, model and loss are in {write_package(name, folder)}")
    next_step(f"pip install -e {shlex.quote(str(folder.absolute()))} && fedkg task check {name}")


@app.command()
def check(task: TaskName) -> None:
    """Try a task on synthetic rows, and say how to mend what would let users see each other."""
    from fedkg.engine.task_check import check_task
    from fedkg.task.registry import get_task

    for shown in check_task(get_task(task)):
        print(f"ok  {shown}", flush=True)
    next_step(f"fedkg demo {task}")


@app.command("list")
def list_tasks(as_json: AsJson = False) -> None:
    """Show the installed tasks. All members of a job need the same version and source."""
    from fedkg.task.installed import entry_point, task_names
    from fedkg.task.registry import get_task, pinned_digest

    records = []
    for name in task_names():
        version, digest, fault = None, None, None
        try:
            version, digest = get_task(name).version, pinned_digest(name)
        except InputError as error:
            fault = str(error)
        entry = entry_point(name)
        records.append(
            {
                "name": name,
                "version": version,
                "source": digest if as_json else digest and digest[:12],
                "package": entry.dist and f"{entry.dist.name} {entry.dist.version}",
                "fault": fault,
            }
        )
    print_records(records, as_json, none="No task is installed.")
