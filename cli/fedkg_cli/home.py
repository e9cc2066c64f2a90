"""Where a machine's coordinator, silo and admin keep their state."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_HOME = Path("~/.fedkg")

HomeFolder = Annotated[
    Path,
    typer.Option(
        "--home", envvar="FEDKG_HOME", help="The folder for state.", callback=lambda path: path.expanduser()
    ),
]
MetricsAddress = Annotated[
    str,
    typer.Option("--metrics", envvar="FEDKG_METRICS", metavar="HOST:PORT", help="Where Prometheus scrapes."),
]


def command(home: Path, words: str) -> str:
    """A command for the user to run next, on the same state."""
    import os
    import shlex

    usual = Path(os.environ.get("FEDKG_HOME", DEFAULT_HOME)).expanduser()
    return f"fedkg {words}" + ("" if home == usual else f" --home {shlex.quote(str(home))}")
