"""A correct sum proves nothing about the masks, so they are pinned, and derived again from the recipe."""

import hashlib
import hmac
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedkg.privacy.params import ReleaseParams
from fedkg_crypto.cohort import Handshake
from fedkg_crypto.identity import IdentityKey

pytestmark = pytest.mark.promises

VECTORS = json.loads((Path(__file__).parents[2] / "crypto/mask_vectors.json").read_text())
JOB, MODEL = bytes.fromhex(VECTORS["job"]), bytes.fromhex(VECTORS["model"])
SIGNING = [Ed25519PrivateKey.from_private_bytes(bytes.fromhex(m["ed25519_seed"])) for m in VECTORS["members"]]
AGREEING = [X25519PrivateKey.from_private_bytes(bytes.fromhex(m["x25519_key"])) for m in VECTORS["members"]]


@pytest.mark.parametrize("step", VECTORS["steps"])
def test_the_product_gives_the_published_masks(step):
    keys = [IdentityKey(key) for key in SIGNING]
    members = [key.identity for key in keys]
    handshakes = [Handshake(k, JOB, members, known_answer_key=x) for k, x in zip(keys, AGREEING, strict=True)]
    request = ReleaseParams(**step["params"]).request(MODEL)
    assert request.hex() == step["request"]
    assert [member.fingerprint for member in members] == [m["fingerprint"] for m in VECTORS["members"]]
    for handshake, expected in zip(handshakes, step["masked_zeros"], strict=True):
        words = np.zeros(6, f"<u{step['params']['bits'] // 8}")
        handshake.complete([other.offer for other in handshakes]).apply(words, request)
        assert words.tobytes().hex() == expected


def frame(*fields):
    return b"".join(struct.pack(">I", len(field)) + field for field in fields)


@pytest.mark.parametrize("step", VECTORS["steps"])
def test_the_documented_recipe_gives_the_published_masks(step):
    names = [key.public_key().public_bytes_raw() for key in SIGNING]
    publics = [key.public_key().public_bytes_raw() for key in AGREEING]
    signatures = [
        key.sign(frame(b"fedkg cohort 1", JOB, public, *sorted(names)))
        for key, public in zip(SIGNING, publics, strict=True)
    ]
    offers = sorted(zip(names, publics, signatures, strict=True))
    transcript = hashlib.sha256(frame(JOB, *(frame(*offer) for offer in offers))).digest()
    assert transcript.hex() == VECTORS["transcript"]
    request, width = struct.pack(">6Q3d", *step["params"].values()) + MODEL, step["params"]["bits"] // 8
    for own, expected in enumerate(step["masked_zeros"]):
        words = [0] * 6
        for other in {0, 1, 2} - {own}:
            extracted = hmac.digest(
                transcript, AGREEING[own].exchange(AGREEING[other].public_key()), "sha256"
            )
            key = hmac.digest(extracted, frame(b"fedkg mask 1", request) + b"\x01", "sha256")
            counters = b"".join(block.to_bytes(16, "big") for block in range(3))
            stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
            for i in range(6):
                mask = int.from_bytes(stream[i * width : (i + 1) * width], "little")
                words[i] += mask if names[own] < names[other] else -mask
        assert b"".join((word % 256**width).to_bytes(width, "little") for word in words).hex() == expected
