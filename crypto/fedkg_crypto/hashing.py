"""SHA-256 digests, plain and keyed."""

from collections.abc import Iterable, Iterator

from cryptography.hazmat.primitives import hashes, hmac


def sha256(data: bytes | memoryview) -> bytes:
    return hashes.Hash.hash(hashes.SHA256(), data)


def keyed_hash(key: bytes, text: str) -> bytes:
    code = hmac.HMAC(key, hashes.SHA256())
    code.update(text.encode())
    return code.finalize()


def keyed_hashes(key: bytes, texts: Iterable[str]) -> Iterator[bytes]:
    """`keyed_hash` of each text. Setting the key up only once makes it several times faster."""
    keyed = hmac.HMAC(key, hashes.SHA256())
    for text in texts:
        code = keyed.copy()
        code.update(text.encode())
        yield code.finalize()


def framed(*fields: bytes) -> bytes:
    """Each field after its length, so that no two lists of fields give the same bytes."""
    return b"".join(len(field).to_bytes(4, "big") + field for field in fields)
