"""`fedkg admin`. These commands load no torch."""

import typer

from fedkg_cli.admin import jobs, members, submit

app = typer.Typer(help="Invite members, and schedule and watch jobs.", no_args_is_help=True)
for part in members, submit, jobs:
    app.add_typer(part.app)
