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
from fedkg_crypto.tally import Tally

pytestmark = pytest.mark.promises

VECTORS = json.loads((Path(__file__).parents[2] / "crypto/mask_vectors.json").read_text())
JOB, MODEL = bytes.fromhex(VECTORS["job"]), bytes.fromhex(VECTORS["model"])
SIGNING = [Ed25519PrivateKey.from_private_bytes(bytes.fromhex(m["ed25519_seed"])) for m in VECTORS["members"]]
AGREEING = [X25519PrivateKey.from_private_bytes(bytes.fromhex(m["x25519_key"])) for m in VECTORS["members"]]


@pytest.mark.parametrize("step", VECTORS["steps"])
def test_the_product_gives_the_published_masks(step):
    keys = [IdentityKey(key) for key in SIGNING]
    members = [key.identity for key in keys]
    tallies = [
        Tally.sign(key, m["total"], m["time"], [*map(bytes.fromhex, m["marks"])])
        for key, m in zip(keys, VECTORS["members"], strict=True)
    ]
    seen = {member: [tally] for member, tally in zip(members, tallies, strict=True)}
    handshakes = [
        Handshake(key, JOB, members, tally=tally, seen=seen, known_answer_key=x)
        for key, tally, x in zip(keys, tallies, AGREEING, strict=True)
    ]
    assert handshakes[0].offer.sightings[members[1]].signature.hex() == VECTORS["first_sights_second"]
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
    bodies = [
        struct.pack(">2d", m["total"], m["time"]) + bytes.fromhex("".join(m["marks"]))
        for m in VECTORS["members"]
    ]
    tallies = [
        key.sign(frame(b"fedkg total 1", body)) + body for key, body in zip(SIGNING, bodies, strict=True)
    ]
    signatures = [
        key.sign(frame(b"fedkg cohort 2", JOB, public, tally, *sorted(names)))
        for key, public, tally in zip(SIGNING, publics, tallies, strict=True)
    ]
    assert [each.hex() for each in signatures] == [m["signature"] for m in VECTORS["members"]]
    sighting = SIGNING[0].sign(frame(b"fedkg sighting 1", publics[0], names[1], tallies[1]))
    assert sighting.hex() == VECTORS["first_sights_second"]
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
            counters = b"".join(block.to_bytes(16, "big") for block in range(2, 5))
            stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
            for i in range(6):
                mask = int.from_bytes(stream[i * width : (i + 1) * width], "little")
                words[i] += mask if names[own] < names[other] else -mask
        assert b"".join((word % 256**width).to_bytes(width, "little") for word in words).hex() == expected
