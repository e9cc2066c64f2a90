"""Catalogues and models' parts, by digest. Uploads and reports pass through memory only."""

from fedkg.errors import InputError, StateError
from fedkg.storage.database import Database
from fedkg.transport.options import PIECE_BYTES
from fedkg.transport.pieces import data_of, make_piece, piece_of
from fedkg_crypto.hashing import sha256
from fedkg_proto import fedkg_pb2 as wire

_MAX_PASSING = 4


class Blobs:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._passing: dict[bytes, bytearray] = {}

    def put(self, digest: bytes, data: bytes) -> None:
        self._db.run("INSERT OR IGNORE INTO blobs (digest, data) VALUES (?, ?)", digest, data)

    def get(self, digest: bytes) -> bytes:
        data = self._db.value("SELECT data FROM blobs WHERE digest = ?", digest)
        if not isinstance(data, bytes) or sha256(data) != digest:
            raise StateError(f"{self._db.description} is damaged: a model or catalogue has changed")
        return data

    def drop_unused(self) -> None:
        self._db.run(
            """DELETE FROM blobs WHERE digest NOT IN (
                SELECT digest FROM parts UNION ALL SELECT public FROM schedules
                UNION ALL SELECT public FROM jobs WHERE public IS NOT NULL)"""
        )

    def piece(self, digest: bytes, offset: int) -> wire.Piece:
        with self._db.lock:
            for row, length in self._db.run("SELECT id, length(data) FROM blobs WHERE digest = ?", digest):
                offset = min(offset, length)
                return make_piece(
                    self._db.read_blob("blobs", "data", row, offset, PIECE_BYTES), offset, length
                )
        if digest not in self._passing:
            raise InputError("the coordinator no longer holds what was asked for")
        return piece_of(memoryview(self._passing[digest]), offset)

    def pass_through(self, data: bytes, digest: bytes | None = None) -> bytes:
        digest = digest or sha256(data)
        newest = [item for item in self._passing.items() if item[0] != digest][1 - _MAX_PASSING :]
        self._passing = dict([*newest, (digest, bytearray(data))])
        return digest

    def receive(self, digest: bytes, piece: wire.Piece) -> None:
        if piece.offset == 0:
            self.pass_through(b"", digest)
        held = self._passing.get(digest, bytearray())
        held += data_of(piece, offset=len(held))

    def uploaded(self, digest: bytes) -> bytes:
        data = bytes(self._passing.get(digest, b""))
        if sha256(data) != digest:
            raise InputError("the upload is incomplete; submit again")
        return data
