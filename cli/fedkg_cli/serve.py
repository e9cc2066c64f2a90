"""`fedkg serve`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg_cli.failure import then_exit_at_once
from fedkg_cli.home import DEFAULT_HOME, HomeFolder
from fedkg_cli.options import reads_tables
from fedkg_cli.serve_options import DEFAULT_ADDRESS, Listen, TokenFile, Workers

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions


@reads_tables
def serve(
    model: Annotated[Path, typer.Argument(help="A model's folder, of any task.")],
    history: Annotated[
        str | None, typer.Option(help="Check-ins or past sales, for requests that bring no history.")
    ] = None,
    listen: Listen = DEFAULT_ADDRESS,
    workers: Workers = 1,
    token_file: TokenFile = None,
    home: HomeFolder = DEFAULT_HOME,
    *,
    options: "ReadOptions",
) -> None:
    """Answer over HTTP with one model. No federation is needed. Open the address to try it."""
    from fedkg.service.logs import service_log

    with then_exit_at_once(), service_log():
        from fedkg.serving import server
        from fedkg.serving.access import made_token_file
        from fedkg.serving.source import FixedModel
        from fedkg.task.card import read_card
        from fedkg.task.registry import get_task, load

        task = get_task(read_card(model).task)

        def opened(_: bool) -> server.Served:
            return server.Served(task, FixedModel.opened(task, load(model), history, options))

        server.serve(opened, listen, token_file or made_token_file(home / "serve.token"), workers)
