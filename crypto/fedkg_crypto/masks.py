"""Pairwise masks: one of a pair adds a key stream to its words, and the other subtracts it.

The stream's key covers the cohort's signed keys and the whole step request, so masks cancel only if
every member saw the same. A request must never be masked twice; step numbers only rise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedkg_crypto.hashing import framed

Words = NDArray[np.unsignedinteger[Any]]

# Small enough that the words and the stream stay in cache while every pair's mask is applied.
_BLOCK_BYTES = 128 * 1024
_ZEROS = memoryview(bytes(_BLOCK_BYTES))


def key_stream(key: bytes) -> CipherContext:
    """AES-256-CTR from the counter 2. Each key is used for one stream only.

    That is GCM's key stream under a zero nonce. No tag is taken: OpenSSL has wider instructions for GCM
    than for CTR, and is over twice as fast with them.
    """
    return Cipher(algorithms.AES256(key), modes.GCM(bytes(12))).encryptor()


def mask_key(secret: bytes, transcript: bytes, request: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=transcript, info=framed(b"fedkg mask 1", request)).derive(secret)


@dataclass(frozen=True)
class Pair:
    secret: bytes = field(repr=False)
    adds: bool


@dataclass(frozen=True)
class Masks:
    """One member's secrets with all the others."""

    transcript: bytes
    pairs: Sequence[Pair]

    @property
    def cohort_size(self) -> int:
        return len(self.pairs) + 1

    def apply(self, words: Words, request: bytes) -> None:
        """Mask `words` in place, modulo the size of a word."""
        streams = [
            (
                key_stream(mask_key(pair.secret, self.transcript, request)),
                np.add if pair.adds else np.subtract,
            )
            for pair in self.pairs
        ]
        # `update_into` may ask for room for one more cipher block than it writes.
        buffer = np.empty(min(words.nbytes, _BLOCK_BYTES) + 16, np.uint8)
        per_block = _BLOCK_BYTES // words.itemsize
        for start in range(0, len(words), per_block):
            block = words[start : start + per_block]
            zeros, mask = _ZEROS[: block.nbytes], buffer[: block.nbytes].view(words.dtype)
            for stream, combine in streams:
                stream.update_into(zeros, buffer.data)
                combine(block, mask, out=block)
