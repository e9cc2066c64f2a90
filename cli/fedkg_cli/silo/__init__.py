"""`fedkg silo`."""

import typer

from fedkg_cli.silo import agent, answers, models, records

app = typer.Typer(help="Join a federation, run the agent, and keep the personal model.", no_args_is_help=True)
for part in agent, records, models, answers:
    app.add_typer(part.app)
