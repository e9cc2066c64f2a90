"""`fedkg audit`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import RefusedError
from fedkg_cli import job_options as job
from fedkg_cli.display import AsJson, print_json, print_table, progress_bar
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@reads_tables
def audit(
    task: job.TaskName = "poi",
    data: Annotated[Path | None, typer.Option(help="A data folder. Default: a synthetic one.")] = None,
    epsilon: job.Epsilon = 4.0,
    runs: Annotated[int, typer.Option(min=1, max=1000, help="Jobs of 1,000 canaries each.")] = 10,
    as_json: AsJson = False,
    *,
    options: "ReadOptions",
) -> None:
    """Attack this installation's releases, and check that its epsilon stands. It spends no budget."""
    from fedkg.audit import audit
    from fedkg.task.registry import get_task
    from fedkg_silo.audit import COLLUDERS, EPSILON, ROSTER, audit_admission

    with tempfile.TemporaryDirectory() as scratch, progress_bar() as progress:
        settings = {} if data else get_task(task).write_demo_data(Path(scratch))
        found = audit(
            task,
            data or Path(scratch),
            epsilon=epsilon,
            runs=runs,
            settings=settings,
            options=options,
            progress=progress,
        )
        admission = audit_admission(task, data or Path(scratch), settings=settings, options=options)
    faults = found.faults + admission.faults
    if as_json:
        print_json(
            vars(found)
            | {"claimed": found.claimed.model_dump(), "admission": vars(admission), "faults": faults}
        )
    else:
        print_table(["attack", "epsilon is at least"], list(found.lower_bounds.items()))
        print(f"\nThese hold with 95% confidence. The claim is {found.claimed}.")
        print(
            f"Under crafted states, one user or series moved a sum by at most {found.move:.3f} of the clip,"
        )
        print(f"and the others' contributions by {found.coupling:.1g} of it.")
        print(f"\nThe default policy promises epsilon {EPSILON:g} if {COLLUDERS} of {ROSTER} silos collude.")
        rows = {
            "lowest c": admission.colluders,
            "smallest cohort": admission.cohort,
            "epsilon under those": admission.epsilon,
            "most groups": admission.groups,
            "jobs a day": admission.jobs_a_day,
        }
        print_table(["it accepted", "value"], [[name, value or "-"] for name, value in rows.items()])
    if faults:
        raise RefusedError(f"the audit refutes the claim: {'; '.join(faults)}")
