import pytest

from federations import Federation, write_town
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR


@pytest.fixture(scope="package")
def hub_process(tmp_path_factory):
    """One real coordinator, with no silos of its own."""
    with Federation(tmp_path_factory.mktemp("hub")) as federation:
        federation.data = write_town(federation.folder / "data", "abcd")
        federation.start_coordinator()
        federation.admin("silos")
        yield federation


@pytest.fixture(scope="package")
def owner(hub_process):
    with connect(hub_process.home(COORDINATOR)) as client:
        yield client
