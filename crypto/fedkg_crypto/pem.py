"""Private keys as unencrypted PKCS#8 in PEM."""

from typing import TypeVar

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from fedkg_crypto.errors import SecurityError

Key = TypeVar("Key", bound=PrivateKeyTypes)


def key_from_pem(pem: str, kind: type[Key], complaint: str) -> Key:
    try:
        key = serialization.load_pem_private_key(pem.encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise SecurityError(complaint) from None
    if not isinstance(key, kind):
        raise SecurityError(complaint)
    return key


def key_to_pem(key: PrivateKeyTypes) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
