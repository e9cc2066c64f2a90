"""Streams encrypted under a passphrase: scrypt, then Cobblestone-256 (C2SP chunked AES-256-GCM).

Each 16 KiB chunk is authenticated before it is given out. Only a stream's end shows that it was not cut.
"""

import io
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from fedkg_crypto.errors import SecurityError

_READ_BYTES = 1 << 16


def key_from(passphrase: str, salt: bytes) -> bytes:
    """Takes 128 MiB. Systems compose accents differently, so the text is normalised first."""
    text = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    return Scrypt(salt, length=32, n=2**17, r=8, p=1).derive(text)


class _Writer(io.RawIOBase):
    def __init__(self, target: IO[bytes], encryptor: Cobblestone256Encryptor) -> None:
        self._target, self._encryptor = target, encryptor

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._target.write(self._encryptor.update(data))
        return len(data)


class _Reader(io.RawIOBase):
    def __init__(self, source: IO[bytes], decryptor: Cobblestone256Decryptor) -> None:
        self._source, self._decryptor = source, decryptor
        self._ready, self._ended = io.BytesIO(), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)) and not self._ended:
            data = self._source.read(_READ_BYTES)
            self._ended = not data
            try:
                self._ready = io.BytesIO(self._decryptor.update(data) if data else self._decryptor.finalize())
            except InvalidTag:
                raise SecurityError("the passphrase is wrong, or the file is damaged or cut short") from None
        return count


@contextmanager
def encrypting(target: IO[bytes], key: bytes, context: bytes) -> Iterator[io.RawIOBase]:
    """A block that raises leaves a stream without an end, which does not decrypt."""
    encryptor = Cobblestone256Encryptor(key, context)
    yield _Writer(target, encryptor)
    target.write(encryptor.finalize())


@contextmanager
def decrypting(source: IO[bytes], key: bytes, context: bytes) -> Iterator[io.RawIOBase]:
    """Verifies the stream to its end, however much of it the block reads."""
    reader = _Reader(source, Cobblestone256Decryptor(key, context))
    yield reader
    while reader.read(_READ_BYTES):
        pass
