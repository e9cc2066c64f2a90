"""What `demo` and `simulate` share: the synthetic example, and the closing tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedkg.reports.section import Section
from fedkg.storage.files import replacing
from fedkg.task.base import Task
from fedkg_cli.display import note, print_section

if TYPE_CHECKING:
    from fedkg.reports.run import Run


def write_synthetic_data(task: Task, out: Path, settings: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """The data folder, and the given settings with those that go with it."""
    out.mkdir(parents=True, exist_ok=True)
    with replacing(data := out / f"synthetic-{task.name}") as draft:
        settings = task.write_demo_data(draft) | settings
    note(f"No --data was given, so this runs on synthetic data, written to {data}")
    return data, settings


def print_outcome(run: "Run", out: Path, samples: Sequence[Section] = ()) -> None:
    from fedkg.reports.gain import conclusion_of, gain_section
    from fedkg.reports.sections import scores_section

    for section in scores_section(run), *samples:
        print_section(section)
    if run.gains:
        print_section(gain_section(run.gains))
        print("", *conclusion_of(run.gains), sep="\n")
    if run.synthetic:
        print("\nAll of this data is synthetic.")
    if answer := run.answer_path(out):
        note(f"The answer is {answer}")
    note(f"\nModels are in {out / 'models'}, and the report is {out / 'report.html'}")
