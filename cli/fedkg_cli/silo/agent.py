"""The operator's commands for joining and running."""

import sys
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

MAX_RANKS = 250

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
def run(
    metrics: MetricsAddress = "127.0.0.1:9465",
    ranks: Annotated[
        int, typer.Option(min=1, help="Processes on each machine that share out the users.")
    ] = 1,
    machines: Annotated[int, typer.Option(min=1, help="Machines that run ranks.")] = 1,
    machine: Annotated[int, typer.Option(min=0, help="This machine's number. The agent runs on 0.")] = 0,
    leader: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where machine 0 listens for the others.")
    ] = None,
    home: HomeFolder = DEFAULT_HOME,
) -> None:
    """Run the agent, in one process or as several ranks. It only dials out to the coordinator."""
    from fedkg.service.logs import service_log
    from fedkg_silo.home import Home

    if ranks * machines > MAX_RANKS:
        raise InputError(f"a silo may have at most {MAX_RANKS} ranks")
    address = _leader_address(leader, machines, machine)
    with then_exit_at_once(), service_log():
        if ranks * machines > 1:
            from fedkg_silo.rank_launcher import launch

            arguments = ["-m", "fedkg_cli", "silo", "run", f"--metrics={metrics}", f"--home={home}"]
            sys.exit(launch(arguments, ranks, machines, machine, address))

        from fedkg_silo import agent
        from fedkg_silo.ranks import follow, joined

        with joined(home) as rank:
            if rank:
                follow()
            else:
                agent.run(Home(home / "silo"), metrics)


def _leader_address(leader: str | None, machines: int, machine: int) -> tuple[str, int] | None:
    from fedkg.transport.address import host_and_port

    if machine >= machines:
        raise InputError(f"--machine counts from 0, and must be below --machines, which is {machines}")
    if (machines > 1) != bool(leader):
        raise InputError("--leader and --machines go together; one machine's ranks stay on loopback")
    try:
        return host_and_port(leader) if leader else None
    except ValueError as error:
        raise InputError(f"--leader: {error}") from None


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
