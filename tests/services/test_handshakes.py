"""Many members connecting at once, as after a restart."""

from concurrent.futures import ThreadPoolExecutor

from fedkg.transport.client import Client
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR


def test_the_coordinator_survives_many_handshakes_at_once(federation):
    federation.start_coordinator()
    federation.admin("silos")
    with connect(federation.home(COORDINATOR)) as admin:
        credentials = admin.credentials

    def dial(_):
        with Client(credentials) as client:
            return client.describe()

    with ThreadPoolExecutor(48) as pool:
        assert all(pool.map(dial, range(5000)))
    federation.check()
