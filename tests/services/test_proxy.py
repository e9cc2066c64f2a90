"""The policy's proxy is the only route, whatever the environment says."""

import select
import socket

import pytest

from fedkg.transport.client import open_channel
from fedkg_crypto.certificates import Authority, Role, Subject
from stand_ins import credentials_from


@pytest.mark.promises
@pytest.mark.parametrize("variable", ["no_proxy", "no_grpc_proxy"])
def test_the_environment_cannot_route_around_the_policys_proxy(monkeypatch, variable):
    monkeypatch.delenv("no_grpc_proxy", raising=False)
    monkeypatch.setenv(variable, "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as hub, socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"127.0.0.1:{hub.getsockname()[1]}"
        credentials = credentials_from(Authority.generate(), Subject("a", Role.SILO, "1"), address)
        with open_channel(credentials, f"http://127.0.0.1:{proxy.getsockname()[1]}") as channel:
            call = channel.unary_unary("/any").future(b"", timeout=60)
            assert select.select([hub, proxy], [], [], 60)[0] == [proxy]
            call.cancel()
