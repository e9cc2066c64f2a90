"""The operator's commands for the personal model. None needs the coordinator or spends budget."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg_cli.display import AsJson, moment_text, next_step, note, print_records
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command

if TYPE_CHECKING:
    from fedkg_silo.versions import Versions

app = typer.Typer()

DatasetName = Annotated[str | None, typer.Option("--dataset", help="Needed if the silo has several.")]


def _versions(home: Path, dataset: str | None) -> "Versions":
    from fedkg_silo.home import Home
    from fedkg_silo.versions import Versions

    silo = Home(home / "silo")
    found = silo.registry.now().dataset(dataset)
    if not found.cards_corrected:
        from fedkg_silo.upgrade import correct_cards  # This loads torch.

        correct_cards(silo, found.name)
    return Versions(silo, found.name)


@app.command()
def models(dataset: DatasetName = None, as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """List the versions of the personal model."""
    versions = _versions(home, dataset)
    cards = versions.cards()
    records = [
        {
            "version": version,
            "in_use": versions.path(version) == versions.in_use(),
            "created": moment_text(card.created.timestamp()),
            "metric": card.metric,
            "scores": card.scores,
            "privacy": str(card.guarantee or "none"),
            "path": str(versions.path(version)),
        }
        for version, card in cards.items()
    ]
    print_records(records, as_json, none="No model yet: the first comes with the first job.")


@app.command()
def rollback(
    version: Annotated[
        int | None, typer.Argument(min=1, help="Default: the one before the model in use.")
    ] = None,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Put another version in use."""
    _announce(home, _versions(home, dataset).roll_back(version))


def _announce(home: Path, version: int) -> None:
    note(f"Version {version} is now in use.")
    next_step(command(home, "silo models"))


@app.command()
def refresh(
    force: Annotated[bool, typer.Option("--force", help="Promote it even if it validates worse.")] = False,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Refit the personal model on the data as it is now."""
    from fedkg_silo import personal
    from fedkg_silo.home import Home

    if version := personal.refresh(Home(home / "silo"), dataset, force=force):
        _announce(home, version)
    else:
        note("The model in use did better on the latest data, and stays. --force replaces it anyway.")


@app.command()
def forget(
    units: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Ids of users or series, as in the data.")
    ],
    absent: Annotated[
        bool, typer.Option("--absent", help="Accept ids that are no longer in the file.")
    ] = False,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Leave users or series out from now on, purge every model that knows them, and fit a new one."""
    from fedkg_silo import personal
    from fedkg_silo.home import Home

    version = personal.forget(Home(home / "silo"), dataset, units, absent=absent)
    note("Forgotten. Your own file is untouched, and so are copies of models that you made.")
    if version:
        _announce(home, version)


@app.command()
def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to answer. Callers need the token.")
    ] = "127.0.0.1:8080",
    token_file: Annotated[
        Path | None,
        typer.Option(envvar="FEDKG_TOKEN_FILE", help="The callers' bearer token. Default: silo/serve.token."),
    ] = None,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Answer over HTTP with the model in use, and swap in each new one."""
    from fedkg.service.logs import service_log

    with service_log():
        from fedkg_silo import serving
        from fedkg_silo.home import Home

        serving.run(Home(home / "silo"), dataset, listen, token_file)
