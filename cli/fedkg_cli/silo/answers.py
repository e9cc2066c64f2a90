"""The operator's command for the answers of statistics jobs. It needs no coordinator and spends no budget."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedkg_cli.display import note
from fedkg_cli.home import DEFAULT_HOME, HomeFolder

app = typer.Typer()


@app.command()
def answer(
    number: Annotated[int | None, typer.Argument(metavar="JOB", min=1, help="Default: the latest.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write an HTML report.")] = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Print a statistics job's answer as CSV, with this silo's own exact figures beside it."""
    from fedkg.task.query import query_task
    from fedkg_silo.answers import with_own_figures
    from fedkg_silo.home import Home

    run = with_own_figures(Home(home / "silo"), number, "this silo")
    sys.stdout.write(query_task(run.task).own_answer(*run.models.values()).to_csv() or "")
    note(f"The estimates have {run.guarantee}. The columns own and own_bounded are not private.")
    if report:
        from fedkg.reports.page import write_report

        write_report(report, run)
        note(f"Wrote {report}")
