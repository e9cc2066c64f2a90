"""The operator's commands for the personal model. None needs the coordinator or spends budget."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import FedkgError, InputError
from fedkg_cli.display import AsJson, moment_text, next_step, note, print_json, print_records, print_table
from fedkg_cli.failure import then_exit_at_once
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, command
from fedkg_cli.serve_options import DEFAULT_ADDRESS, Listen, TokenFile, Workers

if TYPE_CHECKING:
    from fedkg.task.model import Comparison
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
def models(
    rejected: Annotated[bool, typer.Option("--rejected", help="List only the rejected fits.")] = False,
    gain: Annotated[bool, typer.Option("--gain", help="List only the gains over fitting alone.")] = False,
    dataset: DatasetName = None,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """List the versions of the personal model, the latest fits that were rejected, and the gain."""
    versions = _versions(home, dataset)
    if gain:
        _print_gains(versions, as_json, since=0)
        return
    fits = [
        {"rejected": moment_text(datetime.fromisoformat(fit["time"]).timestamp()), "metric": fit["metric"]}
        | {"score": fit.get("new"), "version_in_use": fit["in_use"], "score_in_use": fit.get("previous")}
        for fit in versions.dataset.rejected
    ]
    if rejected:
        print_records(fits, as_json, none="No fit was rejected.")
        return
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
    if fits and not as_json:
        print()
        print_records(fits, as_json, none="")
    if versions.dataset.gains and not as_json:
        print()
        _print_gains(versions, as_json, since=-1)
    if versions.dataset.pending_erasures:
        note("These versions leave forgotten ids out, and will be deleted after the next refit.")


def _print_gains(versions: "Versions", as_json: bool, *, since: int) -> None:
    from fedkg.reports.gain import GAIN_COLUMNS, gain_cells
    from fedkg_silo.gains import measured

    gains = measured(versions.dataset)[since:]
    if as_json:
        print_json(
            [
                {"measured": moment_text(time.timestamp()), "job": job, "conclusion": gain.sentence}
                | gain.model_dump()
                for time, job, gain in gains
            ]
        )
    elif gains:
        rows = [
            [f"{time:%Y-%m-%d}", job, part.name, *gain_cells(part)]
            for time, job, gain in gains
            for part in gain.parts
        ]
        if rows:
            print_table(["measured", "job", "case", *GAIN_COLUMNS], rows)
        print(gains[-1].gain.sentence)
    else:
        note("No gain has been measured yet.")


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
    force: Annotated[
        bool, typer.Option("--force", help="Accept collapsed data, and a model that validates worse.")
    ] = False,
    gain: Annotated[
        bool, typer.Option("--gain", help="Also measure the gain over fitting alone again.")
    ] = False,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Check the data as it is now, have it served, and refit the personal model on it."""
    from fedkg_silo import personal
    from fedkg_silo.home import Home

    if version := personal.refresh(
        Home(home / "silo"), dataset, force=force, gain=gain, report=_print_comparison
    ):
        _announce(home, version)
    else:
        note("The model in use did better, and stays with the new data. --force replaces it anyway.")
    if gain:
        _print_gains(_versions(home, dataset), False, since=-1)


def _print_comparison(comparison: "Comparison") -> None:
    better = "higher" if comparison.higher_is_better else "lower"
    print(
        f"{comparison.metric} on rows that neither model was trained on ({better} is better): "
        f"new {comparison.new:.4f}, in use {comparison.previous:.4f}"
    )


@app.command()
def forget(
    units: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Ids of users or series, as in the data.")
    ],
    absent: Annotated[
        bool, typer.Option("--absent", help="Accept ids that are no longer in the file.")
    ] = False,
    wait: Annotated[
        bool | None,
        typer.Option(
            "--wait/--no-wait", help="Whether to refit now. Default: only if no agent or server will do it."
        ),
    ] = None,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Leave users or series out from now on, and have the models that know them replaced."""
    from fedkg_silo import erasure
    from fedkg_silo.home import Home
    from fedkg_silo.versions import Versions

    silo = Home(home / "silo")
    if erasure.forget(silo, dataset, units, absent=absent):
        note("Forgotten. Your own file is untouched, and so are copies of models that you made.")
    else:
        note("Already forgotten.")
    failures = []
    for name in silo.registry.now().datasets:
        if not Versions(silo, name).know_forgotten_units():
            continue
        if wait is False or (wait is None and erasure.a_service_refits(silo, name)):
            note(f"The models of {name} leave them out, and will be deleted after the next refit.")
            continue
        from fedkg_silo import personal  # This loads torch.

        try:
            if version := personal.catch_up(silo, name):
                _announce(home, version)
        except FedkgError as error:
            failures.append(error)
            note(f"The models of {name} leave them out, but cannot be replaced yet.")
    if failures:
        raise failures[0]


@app.command()
def remove(
    name: Annotated[str | None, typer.Argument(metavar="DATASET", help="The data set's name.")] = None,
    dataset: Annotated[str | None, typer.Option("--dataset", help="The same, as an option.")] = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Retire a data set, and delete its models. What was spent, and who is forgotten, stays on record."""
    from fedkg_silo import removal
    from fedkg_silo.home import Home

    silo, names = Home(home / "silo"), {name, dataset} - {None}
    if len(names) != 1:
        raise InputError(f"name one data set to remove: {', '.join(silo.registry.now().datasets) or 'none'}")
    removal.remove(silo, str(name or dataset))
    note(f"Removed the data set {name or dataset} and its models. Your own file is untouched.")


@app.command()
def serve(
    listen: Listen = DEFAULT_ADDRESS,
    workers: Workers = 1,
    token_file: TokenFile = None,
    dataset: DatasetName = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Answer over HTTP with the model in use, and swap in each new one."""
    from fedkg.service.logs import service_log

    with then_exit_at_once(), service_log():
        from fedkg_silo import serving

        serving.run(home / "silo", dataset, listen, token_file, workers)
