"""`fedkg simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg_cli import job_options as job
from fedkg_cli.display import note, print_section, progress_bar
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@job.takes_settings
@reads_tables
def simulate(
    task: job.TaskName,
    data: Annotated[Path, typer.Option(help="A folder with silos/<name>.csv and, for poi, catalog.csv.")],
    out: Annotated[Path, typer.Option(help="Where models/<name>/ and report.html go.")],
    method: Annotated[str, typer.Option(help="private, alone, pooled, fedavg or published.")] = "private",
    epsilon: job.Epsilon = 4.0,
    seed: job.Seed = 0,
    *,
    settings: dict[str, Any],
    options: "ReadOptions",
) -> None:
    """Train in one process, with no network, to see what joining would bring."""
    from fedkg import simulation
    from fedkg.reports.sections import scores_section

    with progress_bar() as progress:
        run = simulation.simulate(
            task,
            data,
            out,
            method=method,
            epsilon=epsilon,
            seed=seed,
            settings=settings,
            options=options,
            progress=progress,
        )
    run.report(out / "report.html")
    print_section(scores_section(run.cards))
    if answer := run.answer_path(out):
        note(f"The answer is {answer}")
    note(f"Models are in {out / 'models'}, and the report is {out / 'report.html'}")
