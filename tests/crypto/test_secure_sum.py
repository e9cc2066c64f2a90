from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedkg.simulation import form_cohort
from fedkg_crypto.cohort import Handshake, Offer, Sighting, _sighting_statement, _statement
from fedkg_crypto.errors import SecurityError
from fedkg_crypto.identity import Identity, IdentityKey, parse_fingerprint
from fedkg_crypto.masks import key_stream
from fedkg_crypto.noise import LARGEST_DEVIATE, _box_muller, rounded_gaussian
from fedkg_crypto.secure_sum import RunningSum, to_words
from fedkg_crypto.tally import Tally

pytestmark = pytest.mark.promises


def masked(vector, masks, bits=32, request=b"step"):
    words = to_words(vector, grid=0.5, bits=bits, noise=lambda centres: np.zeros(len(centres), np.int64))
    masks.apply(words, request)
    return words.tobytes()


@given(st.integers(2, 6), st.sampled_from([1, 5, 32_765, 70_001]), st.sampled_from([32, 64]))
def test_masks_cancel_and_leave_the_exact_sum(members, size, bits):
    reach = min(2 ** (bits - 1) // members, 2**50)
    vectors = np.random.default_rng(size).choice([-reach + 1, -1, 0, 1, reach - 1], (members, size)) * 0.5
    total = RunningSum(size, bits=bits)
    for vector, masks in zip(vectors, form_cohort(members), strict=True):
        release = masked(vector, masks, bits)
        total.add(release[16:], 16)
        total.add(release[:16])
    assert np.array_equal(total.total(grid=0.5), vectors.sum(0))


def test_a_release_alone_is_uniform_and_new_at_each_step():
    masks = form_cohort(3)[0]
    first, second = (
        np.frombuffer(masked(np.zeros(50_000), masks, request=r), np.uint8) for r in (b"1", b"2")
    )
    assert stats.chisquare(np.bincount(first)).pvalue > 1e-7
    assert stats.chisquare(np.bincount(first - second)).pvalue > 1e-7


@pytest.mark.parametrize(
    "requests", [[b"a", b"a", b"b"], [b"a", b"a"]], ids=["another request", "a missing member"]
)
def test_the_check_words_show_that_masks_did_not_cancel(requests):
    total = RunningSum(3, bits=32)
    for masks, request in zip(form_cohort(3), requests, strict=False):
        total.add(masked(np.ones(3), masks, request=request))
    with pytest.raises(SecurityError, match="did not cancel"):
        total.total(grid=0.5)


@pytest.mark.parametrize(("length", "offset"), [(3, 0), (4, 2), (32, 0), (8, 24), (4, -4)])
def test_a_piece_that_does_not_fit_is_refused(length, offset):
    with pytest.raises(SecurityError):
        RunningSum(3, bits=32).add(bytes(length), offset)


def test_noise_is_gaussian_independent_and_never_the_same():
    np.random.seed(0)
    noise = rounded_gaussian(np.zeros(200_001), 1e4)
    np.random.seed(0)
    assert len(noise) == 200_001
    assert stats.kstest(noise / 1e4, "norm").pvalue > 1e-7
    assert abs(np.corrcoef(noise[:100_000], noise[100_001:])[0, 1]) < 0.02
    assert abs(np.corrcoef(noise, rounded_gaussian(np.zeros(200_001), 1e4))[0, 1]) < 0.02


def test_rounded_shares_add_up_to_a_total_that_depends_on_the_sum_alone():
    """Rounded before the noise, these would add up to 0, 1 and 2. A narrow noise shows the most."""
    noise, count = partial(rounded_gaussian, deviation=1.0), 100_000
    for parts in [0.4, 0.4, 0.4], [1e9 + 1.2, -1e9, 0], [0.6, 0.6, 0]:
        total = RunningSum(count, bits=32)
        for part in parts:
            total.add(to_words(np.full(count, part), grid=1.0, bits=32, noise=noise).tobytes())
        assert total.total(grid=1.0).mean() == pytest.approx(1.2, abs=0.04)
        assert total.total(grid=1.0).var() == pytest.approx(3 * (1 + 1 / 12), rel=0.03)


def test_noise_is_the_textbook_transform_to_a_millionth_of_a_step_and_within_its_stated_reach():
    edges = [0, 1, 2**62, 2**63 - 1, 2**63, 3 * 2**62, 2**64 - 1]
    draws = np.random.default_rng(0).integers(2**64, size=(2, 10_000), dtype=np.uint64)
    draws = np.hstack([draws, np.array(np.meshgrid(*[np.array(edges, np.uint64)] * 2)).reshape(2, -1)])
    radius, angle = np.sqrt(-2 * np.log((draws[0] + 0.5) / 2.0**64)), 2 * np.pi * (draws[1] / 2.0**64)
    widest = 2**24
    noise = _box_muller(draws, widest)
    assert np.abs(noise - widest * radius * [np.cos(angle), np.sin(angle)]).max() < 1e-6
    assert 9.4 < np.abs(noise).max() / widest <= LARGEST_DEVIATE


def test_a_key_stream_is_aes_ctr_from_the_counter_2_however_it_is_cut():
    ours, ctr = (
        key_stream(bytes(32)),
        Cipher(algorithms.AES(bytes(32)), modes.CTR((2).to_bytes(16))).encryptor(),
    )
    assert b"".join(ours.update(bytes(n)) for n in (4, 1 << 21, 20)) == ctr.update(bytes(24 + (1 << 21)))


class TestHandshake:
    keys = tuple(IdentityKey.generate() for _ in range(3))
    members = tuple(key.identity for key in keys)

    def signed(self, key, job=b"job"):
        own, tally = self.keys[2], Tally.sign(self.keys[2], 0, 0, [bytes(8)])
        seen = {each: Sighting([], own.sign(_sighting_statement(key, each, []))) for each in self.members}
        return Offer(own.identity, key, tally, own.sign(_statement(job, self.members, key, tally)), seen)

    @pytest.mark.parametrize(
        "fault",
        ["swapped key", "other job", "other list", "missing", "own replaced", "low order", "copied key"],
    )
    def test_bad_offers_are_refused(self, fault):
        handshakes = [Handshake(key, b"job", self.members) for key in self.keys]
        own, second, third = (handshake.offer for handshake in handshakes)
        fresh = X25519PrivateKey.generate().public_key().public_bytes_raw()
        offers = {
            "swapped key": [own, second, replace(third, key=fresh)],
            "other job": [own, second, self.signed(fresh, b"other")],
            "other list": [own, second, Handshake(self.keys[2], b"job", self.members[1:]).offer],
            "missing": [own, second],
            "own replaced": [Handshake(self.keys[0], b"job", self.members).offer, second, third],
            "low order": [own, second, self.signed(bytes(32))],
            "copied key": [own, second, self.signed(second.key)],
        }[fault]
        with pytest.raises(SecurityError):
            handshakes[0].complete(offers)

    def test_a_coordinator_can_neither_hide_nor_swap_what_a_witness_has_seen(self):
        me, witness = self.members[0], self.keys[1]
        seen = {me: [Tally.sign(self.keys[0], 0.7, 1, [b"a" * 8])]}
        earlier = Handshake(witness, b"job", self.members).offer
        own, third = (Handshake(key, b"job", self.members) for key in self.keys[::2])
        second = Handshake(
            witness, b"job", self.members, tally=Tally.sign(witness, 2, 1, [b"b" * 8]), seen=seen
        ).offer
        for changes in (
            {"sightings": {}},
            {"sightings": earlier.sightings},
            {"sightings": {me: replace(second.sightings[me], tallies=[])}},
            {"sightings": {me: second.sightings[self.members[2]]}},
            {"tally": earlier.tally},
        ):
            with pytest.raises(SecurityError):
                own.complete([own.offer, replace(second, **changes), third.offer])
        assert own.complete([offer.addressed_to(me) for offer in (own.offer, second, third.offer)])

    @pytest.mark.parametrize("chosen", [(0, 1, 1), (1, 2), (0,)])
    def test_bad_member_lists_are_refused(self, chosen):
        with pytest.raises(SecurityError):
            Handshake(self.keys[0], b"job", [self.members[i] for i in chosen])


def test_a_fingerprint_may_be_typed_in_any_case_and_spacing():
    fingerprint = IdentityKey.generate().identity.fingerprint
    assert parse_fingerprint(fingerprint.upper().replace("-", " ")) == fingerprint
    with pytest.raises(SecurityError, match="not a fingerprint"):
        parse_fingerprint(fingerprint[:-1])
    with pytest.raises(SecurityError):
        Identity(b"short")
