"""`fedkg demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedkg_cli import job_options as job
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@job.takes_settings
@reads_tables
def demo(
    task: job.TaskName = "poi",
    data: Annotated[Path | None, typer.Option(help="A data folder. Default: synthetic data.")] = None,
    out: Annotated[Path, typer.Option(help="Where models/<name>/ and report.html go.")] = Path("fedkg-demo"),
    epsilon: job.Epsilon = 4.0,
    seed: job.Seed = 0,
    *,
    settings: dict[str, Any],
    options: "ReadOptions",
) -> None:
    """Run a whole federation on this machine: real processes, certificates, noise and masks."""
    from fedkg_cli.demo_run import run_demo

    run_demo(task, data, out, options, {"epsilon": epsilon, "seed": seed, "settings": settings})
