"""The connections between a silo's ranks: mutual TLS 1.3 from each rank to rank 0.

Ranks exchange ids, the job's secret and un-noised sums, and gloo would carry those in the clear. All ranks
hold one private key and trust only its certificate. That holds on loopback too, which other users share.
"""

import socket
import ssl
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedkg.errors import InputError, RankLostError, RefusedError, StateError, UnreachableError
from fedkg.service import logs
from fedkg.storage.files import locked, write_private
from fedkg_crypto.certificates import TlsKey, self_signed

KEY_FILE = "ranks.pem"

_VERSION = b"fedkg ranks 1"
_WELCOME = b"welcome"
_JOIN_S, _HANDSHAKE_S, _RETRY_S = 600.0, 20.0, 0.2
# A machine that vanishes is noticed within a minute, however long the link is idle.
_KEEPALIVE = {socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3} | (
    {socket.TCP_KEEPIDLE: 20} if hasattr(socket, "TCP_KEEPIDLE") else {}
)
_LENGTH = struct.Struct(">Q")


class Link:
    """Carries messages, each a list of byte strings."""

    def __init__(self, connection: ssl.SSLSocket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.connection, self.peer = connection, peer

    def send(self, fields: Sequence[bytes | memoryview]) -> None:
        with self._lost_on_failure():
            self.connection.sendall(b"".join(map(_LENGTH.pack, [len(fields), *map(len, fields)])))
            for field in fields:
                self.connection.sendall(field)

    def receive(self) -> list[bytes]:
        with self._lost_on_failure():
            (count,) = _LENGTH.unpack(self._read(_LENGTH.size))
            return [self._read(length) for (length,) in _LENGTH.iter_unpack(self._read(count * _LENGTH.size))]

    def _read(self, length: int) -> bytes:
        whole = memoryview(bytearray(length))
        rest = whole
        while rest:
            if not (count := self.connection.recv_into(rest)):
                raise ConnectionError("it closed the connection")
            rest = rest[count:]
        return bytes(whole)

    @contextmanager
    def _lost_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RankLostError(f"lost {self.peer} ({error}); start the silo's ranks again") from error


def make_key(path: Path) -> None:
    """Unless there is one. All ranks of the first machine may call this at once."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            key = TlsKey()
            write_private(path, key.to_pem() + self_signed(key, "fedkg ranks").pem)


def _context(key: Path, protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(key)
        context.load_verify_locations(key)
    except FileNotFoundError:
        raise InputError(f"there is no {key}; copy it from the first machine, which makes it") from None
    except ssl.SSLError:
        raise StateError(f"{key} is damaged; copy it again, or delete it on the first machine") from None
    return context


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"cannot listen for the other ranks at {host}:{port}: {error.strerror}") from None


def accept_all(listener: socket.socket, key: Path, size: int) -> list[Link]:
    """Rank 0's links to the others. Whoever else connects is turned away, and the wait goes on."""
    context, links = _context(key, ssl.PROTOCOL_TLS_SERVER), dict[bytes, Link]()
    expected, deadline = {b"%d" % rank for rank in range(1, size)}, time.monotonic() + _JOIN_S
    while missing := expected - links.keys():
        try:
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            plain, (host, *_) = listener.accept()
        except TimeoutError:
            raise UnreachableError(f"{len(missing)} of {size} ranks did not join in {_JOIN_S:g} s") from None
        try:
            plain.settimeout(_HANDSHAKE_S)
            link = Link(context.wrap_socket(plain, server_side=True), host)
            version, rank, their_size = link.receive()
            if version != _VERSION or their_size != b"%d" % size or rank not in missing:
                link.send([b"its version, --ranks or --machines differs, or its --machine is taken"])
                raise ValueError("it does not fit this silo's ranks")
            link.send([_WELCOME])
        except (OSError, ValueError, RankLostError) as error:
            logs.warning("turned away a connection to the ranks' port", host=host, cause=str(error))
            continue
        link.connection.settimeout(None)
        link.peer, links[rank] = f"rank {rank.decode()}", link
    return list(links.values())


def connect(host: str, port: int, key: Path, rank: int, size: int) -> Link:
    """Another rank's link to rank 0, which may not have started yet."""
    context, deadline = _context(key, ssl.PROTOCOL_TLS_CLIENT), time.monotonic() + _JOIN_S
    while True:
        try:
            plain = socket.create_connection((host, port), _HANDSHAKE_S)
            plain.settimeout(_JOIN_S)
            link = Link(context.wrap_socket(plain), "rank 0")
            break
        except ssl.SSLCertVerificationError:
            raise RefusedError(f"{host}:{port} does not hold {key}; copy it from the first machine") from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise UnreachableError(f"rank 0 does not answer at {host}:{port}: {error}") from None
            time.sleep(_RETRY_S)
    link.send([_VERSION, b"%d" % rank, b"%d" % size])
    if (answer := link.receive()[0]) != _WELCOME:
        raise InputError(f"rank 0 turned rank {rank} away: {answer.decode()}")
    link.connection.settimeout(None)
    return link
