"""The options that `fedkg serve` and `fedkg silo serve` share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_ADDRESS = "127.0.0.1:8080"

Listen = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to answer. Callers need the token.")]
Workers = Annotated[
    int,
    typer.Option(
        min=1,
        max=256,
        envvar="FEDKG_WORKERS",
        help="Processes. Each uses a core, and holds the model and data.",
    ),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        envvar="FEDKG_TOKEN_FILE",
        help="The callers' bearer token. Default: serve.token, made at first start.",
    ),
]
