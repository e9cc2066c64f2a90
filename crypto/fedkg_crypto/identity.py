"""A silo's long-lived Ed25519 key. Operators confirm its fingerprint with each other, out of band."""

import base64
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from fedkg_crypto.errors import SecurityError
from fedkg_crypto.hashing import framed, sha256
from fedkg_crypto.pem import key_from_pem, key_to_pem


@dataclass(frozen=True, order=True)
class Identity:
    raw: bytes

    def __post_init__(self) -> None:
        if len(self.raw) != 32:
            raise SecurityError("an identity key must be 32 bytes long")

    @cached_property
    def fingerprint(self) -> str:
        """160 bits of the key's digest, in groups that can be read out over the telephone."""
        return parse_fingerprint(
            base64.b32encode(sha256(framed(b"fedkg identity 1", self.raw))[:20]).decode()
        )

    def verify(self, signature: bytes, message: bytes) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.raw).verify(signature, message)
        except InvalidSignature:
            raise SecurityError(f"a signature in the name of {self.fingerprint} is false") from None


def parse_fingerprint(text: str) -> str:
    """The usual spelling of a fingerprint typed in any letter case, with or without separators."""
    letters = re.sub(r"[\s:-]", "", text).lower()
    if not re.fullmatch(r"[a-z2-7]{32}", letters):
        raise SecurityError(f"{text!r} is not a fingerprint, which has 32 characters from a-z and 2-7")
    return "-".join(letters[start : start + 4] for start in range(0, 32, 4))


class IdentityKey:
    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.identity = Identity(key.public_key().public_bytes_raw())

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_pem(cls, pem: str) -> Self:
        complaint = "the identity key is not an Ed25519 key in PEM form"
        return cls(key_from_pem(pem, Ed25519PrivateKey, complaint))  # type: ignore[type-abstract]

    def to_pem(self) -> str:
        return key_to_pem(self._key)

    def sign(self, message: bytes) -> bytes:
        return self._key.sign(message)
