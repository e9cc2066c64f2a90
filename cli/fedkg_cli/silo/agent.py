"""The operator's commands for joining and running."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedkg.errors import InputError, RefusedError
from fedkg_cli.display import AsJson, next_step, note, print_records
from fedkg_cli.failure import then_exit_at_once
from fedkg_cli.home import DEFAULT_HOME, HomeFolder, MetricsAddress, command
from fedkg_cli.job_options import assignments
from fedkg_cli.move import InvitationAddress, NewAddress, approve_address, read_invitation
from fedkg_cli.options import reads_tables

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions

app = typer.Typer()


@app.command()
@reads_tables
def join(
    invitation: Annotated[Path | None, typer.Argument(help="Not needed only to register data.")] = None,
    data: Annotated[
        str | None, typer.Option(help="The silo's table. It is read from there, never copied.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="See `fedkg task list`. Default: the one that fits the data.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="The data's name in jobs. Default: the task's.")] = None,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A line of the first policy.")
    ] = None,
    if_new: Annotated[bool, typer.Option("--if-new", help="Change nothing if the silo has joined.")] = False,
    address: InvitationAddress = None,
    home: HomeFolder = DEFAULT_HOME,
    *,
    options: "ReadOptions",
) -> None:
    """Enrol with an invitation, and register data. Prints the silo's fingerprint."""
    from fedkg_silo import datasets, joining
    from fedkg_silo.home import Home

    folder = home / "silo"
    if not (invitation or data) or (policy and not invitation):
        raise InputError(
            "give an invitation, or --data FILE for a silo that has joined; --policy needs an invitation"
        )
    if if_new and folder.exists():
        silo = Home(folder)
        invitation, data = None, None if silo.registry.now().datasets else data
    # The data is read first, so that a bad file does not use the invitation up.
    credentials = read_invitation(invitation, address) if invitation else None
    found = datasets.examine(data, options, task=task, name=dataset) if data else None
    silo = joining.join(folder, credentials, assignments(policy, "--policy")) if credentials else Home(folder)
    if found:
        datasets.register(silo, found)
        note(f"Registered {found.path} as the data set {found.name}.")
    entry = f"{silo.credentials().own.subject.name}={silo.identity_key.identity.fingerprint}"
    note(f"What this silo agrees to is in {silo.policy_path}")
    print(entry)
    note("Give that fingerprint to the other operators yourself, not through the coordinator.")
    next_step(command(home, "silo trust NAME=FINGERPRINT..."), "Next, with theirs")


@app.command()
def trust(
    entries: Annotated[list[str] | None, typer.Argument(metavar="[NAME=]FINGERPRINT...")] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Withdraw trust, from the next step on. A name is enough.")
    ] = False,
    as_json: AsJson = False,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Approve other silos by the fingerprints that their operators gave you, and list those approved."""
    from fedkg_silo.home import Home
    from fedkg_silo.joining import change_trust

    silo = Home(home / "silo")
    change_trust(silo, entries or [], remove=remove)
    known = {silo.identity_key.identity.fingerprint: "(this silo)"} | silo.registry.now().trusted
    print_records([{"name": name, "fingerprint": each} for each, name in known.items()], as_json, none="")
    if entries and not remove:
        next_step(command(home, "silo run"), "Next, unless it runs")


@app.command()
def move(address: NewAddress, home: HomeFolder = DEFAULT_HOME) -> None:
    """Approve the coordinator's new address, before or after it moves. A running agent follows."""
    from fedkg_silo.home import Home

    silo = Home(home / "silo")
    approve_address(silo.credentials_path, address, silo.policy.proxy)
    silo.journal.append("move", address=address)


@app.command()
def run(metrics: MetricsAddress = "127.0.0.1:9465", home: HomeFolder = DEFAULT_HOME) -> None:
    """Run the agent, alone or under torchrun. It only dials out."""
    from fedkg.service.logs import service_log
    from fedkg_silo.home import Home

    with then_exit_at_once(), service_log():
        from fedkg_silo import agent, ranks

        with ranks.joined() as rank:
            if rank:
                ranks.follow()
            else:
                agent.run(Home(home / "silo"), metrics)


@app.command()
def doctor(as_json: AsJson = False, home: HomeFolder = DEFAULT_HOME) -> None:
    """Find what keeps this silo from training, and say what to do about it."""
    from dataclasses import asdict

    from fedkg_silo.doctor import examine
    from fedkg_silo.home import Home

    findings = list(examine(Home(home / "silo")))
    print_records([asdict(finding) for finding in findings], as_json, none="")
    if failed := [finding.check for finding in findings if not finding.ok]:
        raise RefusedError(f"problems with: {', '.join(failed)}")
    next_step(command(home, "silo run"), "Next, unless it runs")
