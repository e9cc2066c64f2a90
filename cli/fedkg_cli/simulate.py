"""`fedkg simulate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg_cli import job_options as job
from fedkg_cli.display import progress_bar
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@job.takes_settings
@reads_tables
def simulate(
    task: job.TaskName,
    data: Annotated[
        Path | None,
        typer.Option(
            help="A folder with silos/<name>.csv and, for poi, catalog.csv. Default: synthetic data."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where models/<name>/ and report.html go.")] = Path(
        "fedkg-simulation"
    ),
    method: Annotated[str, typer.Option(help="private, alone, pooled, fedavg or published.")] = "private",
    epsilon: job.Epsilon = 4.0,
    seed: job.Seed = 0,
    gain: Annotated[bool, typer.Option(help="Measure each silo's gain over fitting alone.")] = True,
    *,
    settings: dict[str, Any],
    options: "ReadOptions",
) -> None:
    """Train in one process, with no network, to see what joining would bring."""
    from fedkg import simulation
    from fedkg.task.registry import get_task
    from fedkg_cli.outcome import print_outcome, write_synthetic_data

    synthetic = data is None
    if data is None:
        data, settings = write_synthetic_data(get_task(task), out, settings)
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
            gain=gain,
            progress=progress,
        )
    run = replace(run, synthetic=synthetic)
    run.report(out / "report.html")
    print_outcome(run, out)
