"""Moving to a new address: it is announced, members approve it, and then it becomes the address."""

from fedkg.errors import InputError
from fedkg.storage.files import write_private
from fedkg.transport.address import host_and_port
from fedkg_coordinator.home import SETTINGS, Home
from fedkg_coordinator.roster import Standing
from fedkg_coordinator.settings import CoordinatorSettings


def announce(home: Home, address: str | None, *, by: str) -> None:
    """None withdraws the announcement."""
    if address is not None:
        CoordinatorSettings.parse({"address": address}, "the move")
    with home.database.transaction():
        home.database.run("DELETE FROM announcement")
        if address is not None:
            home.database.run("INSERT INTO announcement VALUES (?)", address)
        home.journal.append("announce", address=address, by=by)


def left_behind(home: Home) -> list[str]:
    """Members who have not said that they will dial the announced address."""
    if home.announced_address is None:
        return []
    rows = home.database.run(
        "SELECT name FROM members LEFT JOIN check_ins USING (name) "
        "WHERE approved_address IS NOT ? AND standing != ? ORDER BY name",
        home.announced_address,
        Standing.REVOKED,
    )
    return [row["name"] for row in rows]


def settings_after(home: Home) -> CoordinatorSettings:
    """The old name stays in the certificate, for members who still reach the coordinator by it."""
    old, address = home.settings, home.announced_address
    if address in (None, old.address):
        return old
    names = list(dict.fromkeys([*old.other_names, host_and_port(old.address)[0]]))
    return CoordinatorSettings.parse(old.model_dump() | {"address": address, "other_names": names})


def finish(home: Home, *, by: str) -> None:
    """Takes effect at the next start. The announcement stays, for members who have been away."""
    if home.announced_address is None:
        raise InputError("no address is announced; start with `fedkg coordinator move HOST:PORT`")
    home.journal.append("move", address=home.announced_address, by=by)
    write_private(home.folder / SETTINGS, settings_after(home).to_toml())
