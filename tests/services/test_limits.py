"""A real coordinator, under caps on memory and CPU time, outlasts floods and serves an honest member."""

import asyncio
import re
import resource
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

import grpc
import pytest

from fedkg.errors import RefusedError
from fedkg.transport.client import Client, enrol
from fedkg.transport.options import MAX_CALLS, MAX_CALLS_EACH, MAX_STREAMS, PIECE_BYTES, PROTOCOL_HEADER
from fedkg_cli.admin.connection import connect
from fedkg_cli.federation import COORDINATOR
from fedkg_coordinator import admin
from fedkg_crypto.certificates import TlsKey
from fedkg_crypto.identity import IdentityKey
from fedkg_proto import PROTOCOL
from fedkg_proto import fedkg_pb2 as wire

pytestmark = [pytest.mark.promises, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

ROOM_BYTES, CPU_S, PATIENCE_S = 200 << 20, 60, 120
METADATA = [(PROTOCOL_HEADER, str(PROTOCOL))]


class CappedHub:
    def __init__(self, federation, owner):
        self.federation, self.owner = federation, owner
        self.honest = self.member("honest", "silo")
        pid = federation.services[COORDINATOR].pid
        held = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
        resource.prlimit(pid, resource.RLIMIT_DATA, (held + ROOM_BYTES,) * 2)
        resource.prlimit(pid, resource.RLIMIT_CPU, (CPU_S,) * 2)

    def invitation(self, name, role="silo"):
        return admin.invite(self.owner, name, role, timedelta(hours=1))

    def member(self, name, role="viewer"):
        return enrol(self.invitation(name, role), IdentityKey.generate() if role == "silo" else None)

    def check_serving(self):
        with Client(self.honest) as client:
            client.call(client.stub.Exchange, wire.Report(session=b"1", at_once=True))
            assert client.describe().name == "honest"
        self.federation.check()


@pytest.fixture
def hub(federation):
    federation.start_coordinator()
    federation.admin("silos")
    with connect(federation.home(COORDINATOR)) as owner:
        capped = CappedHub(federation, owner)
        yield capped
        capped.check_serving()


def connection(credentials):
    """A new one each time, with none of our client's limits."""
    tls = (text.encode() for text in (credentials.authority, credentials.key, credentials.certificate))
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.secure_channel(credentials.address, grpc.ssl_channel_credentials(*tls), options)


def send(channel, method, message=b"", **options):
    call = channel.unary_unary(f"/fedkg.v1.Coordinator/{method}")
    return call(message, **{"metadata": METADATA, "timeout": PATIENCE_S} | options)


def stall(channel, method="Describe"):
    """Opens a call, and holds its message back."""
    return channel.stream_unary(f"/fedkg.v1.Coordinator/{method}")(metadata=METADATA, timeout=PATIENCE_S)


async def stall_many(credentials, count, method="Describe"):
    channels = [connection(credentials) for _ in range(0, count, MAX_STREAMS)]
    for channel in channels:
        await channel.channel_ready()
    return channels, [stall(channels[number // MAX_STREAMS], method) for number in range(count)]


async def outcomes(calls, count=None):
    """The statuses of the first `count` calls to end."""
    while len(ended := [call for call in calls if call.done()]) < (count or len(calls)):
        await asyncio.sleep(0.02)
    return Counter([(await call.code()).name for call in ended])


def test_huge_and_compressed_messages_are_refused_before_they_fill_memory(hub):
    async def flood(credentials, huge=bytes(ROOM_BYTES * 3 // 2)):
        async with connection(credentials) as channel:
            sizes = [2 * PIECE_BYTES + 1, len(huge)]
            plain = [await send(channel, "Describe", huge[:size]).code() for size in sizes]
            assert set(plain) == {grpc.StatusCode.RESOURCE_EXHAUSTED}
            # This shrinks to well under the limit.
            packed = send(channel, "Describe", huge, compression=grpc.Compression.Gzip)
            assert await packed.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    asyncio.run(flood(hub.member("loud")))


def test_a_connection_holds_only_so_many_calls(hub):
    async def flood(credentials):
        async with connection(credentials) as channel:
            await send(channel, "Describe")
            held = [stall(channel) for _ in range(MAX_STREAMS)]
            await asyncio.sleep(0.2)
            assert await send(channel, "Describe", timeout=1).code() == grpc.StatusCode.DEADLINE_EXCEEDED
            hub.check_serving()
            for call in held:
                await call.write(b"")
            assert await outcomes(held) == {"OK": MAX_STREAMS}

    asyncio.run(flood(hub.member("greedy")))


def test_one_caller_cannot_take_the_calls_of_the_others(hub):
    async def flood(member, spent):
        _channels, calls = await stall_many(member, MAX_CALLS + 200)
        refused = await outcomes(calls, len(calls) - MAX_CALLS_EACH)
        assert refused["UNAVAILABLE"] and not refused["DEADLINE_EXCEEDED"]
        hub.check_serving()
        assert sum(not call.done() for call in calls) == MAX_CALLS_EACH
        _others, calls = await stall_many(spent, 40, "Enrol")
        assert await outcomes(calls) == {"PERMISSION_DENIED": 40}

    enrol(spent := hub.invitation("spent"), IdentityKey.generate())
    asyncio.run(flood(hub.member("greedy"), spent))


def test_a_call_that_was_held_open_does_not_outlive_a_revocation(hub):
    async def outwait(credentials):
        _channels, calls = await stall_many(credentials, MAX_CALLS_EACH + 1)
        await outcomes(calls, 1)
        hub.owner.call(hub.owner.stub.SetStanding, wire.StandingRequest(name="patient"))
        held = next(call for call in calls if not call.done())
        await held.write(b"")
        assert await held.code() == grpc.StatusCode.PERMISSION_DENIED

    asyncio.run(outwait(hub.member("patient")))


def test_calls_in_all_are_bounded_and_come_back_when_a_flood_ends(hub):
    async def flood(members):
        opened = [await stall_many(member, MAX_CALLS_EACH) for member in members]
        calls = [call for _, some in opened for call in some]
        beyond = len(calls) - MAX_CALLS
        assert await outcomes(calls, beyond) == {"RESOURCE_EXHAUSTED": beyond}
        for call in calls:
            call.cancel()
        for member in members:
            while await send(channel := connection(member), "Describe").code() != grpc.StatusCode.OK:
                await channel.close()

    members = [hub.member(f"m{number}") for number in range(MAX_CALLS // MAX_CALLS_EACH + 2)]
    asyncio.run(asyncio.wait_for(flood(members), PATIENCE_S))


def test_a_storm_of_enrolments_gets_five_attempts_and_spoils_no_other_invitation(hub):
    forged = wire.EnrolRequest(
        signing_request=TlsKey().signing_request(),
        identity=IdentityKey.generate().identity.raw,
        proof=bytes(64),
    ).SerializeToString()

    async def guess(invitation):
        async with connection(invitation) as channel:
            return [await send(channel, "Enrol", forged).details() for _ in range(100)]

    async def storm(invitation):
        return [text for texts in await asyncio.gather(*map(guess, [invitation] * 10)) for text in texts]

    stolen, other = hub.invitation("stolen"), hub.invitation("other")
    answers = asyncio.run(storm(stolen))
    assert [sum(word in text for text in answers) for word in ("signature", "withdrawn")] == [5, 995]
    with pytest.raises(RefusedError, match="withdrawn"):
        enrol(stolen, IdentityKey.generate())
    assert enrol(other, IdentityKey.generate()).own.subject.name == "other"
