"""How the members of a cohort agree on pairwise secrets through a coordinator that they do not trust.

Each member signs a fresh X25519 key together with the job's hash and the member list. The secrets
stay in memory and are never shared or reconstructed: when a member leaves, the rest start again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedkg_crypto.errors import SecurityError
from fedkg_crypto.hashing import framed, sha256
from fedkg_crypto.identity import Identity, IdentityKey
from fedkg_crypto.masks import Masks, Pair


@dataclass(frozen=True)
class Offer:
    member: Identity
    key: bytes
    signature: bytes

    def verify(self, job: bytes, members: Sequence[Identity]) -> None:
        self.member.verify(self.signature, _statement(job, members, self.key))
        try:
            X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(self.key))
        except ValueError:
            # A point of low order would make the pair's secret known to everyone.
            raise SecurityError(f"{self.member.fingerprint} offers an unusable key") from None


def _statement(job: bytes, members: Sequence[Identity], key: bytes) -> bytes:
    return framed(b"fedkg cohort 1", job, key, *(member.raw for member in sorted(members)))


class Handshake:
    """One member's side. The caller must already have approved every identity in `members`."""

    def __init__(
        self,
        own: IdentityKey,
        job: bytes,
        members: Sequence[Identity],
        *,
        known_answer_key: X25519PrivateKey | None = None,
    ) -> None:
        if len(set(members)) != len(members):
            raise SecurityError("the member list names a key twice")
        if own.identity not in members or len(members) < 2:
            raise SecurityError("the member list must hold this silo and at least one other")
        self._job = job
        self._members = sorted(members)
        self._key = known_answer_key or X25519PrivateKey.generate()
        public = self._key.public_key().public_bytes_raw()
        self.offer = Offer(own.identity, public, own.sign(_statement(job, members, public)))

    def complete(self, offers: Sequence[Offer]) -> Masks:
        offers = sorted(offers, key=lambda offer: offer.member)
        if [offer.member for offer in offers] != self._members or self.offer not in offers:
            raise SecurityError("the signed keys are not those of the proposed members")
        if len({offer.key for offer in offers}) != len(offers):
            raise SecurityError("two members offer the same key")
        for offer in offers:
            offer.verify(self._job, self._members)
        transcript = sha256(framed(self._job, *(framed(o.member.raw, o.key, o.signature) for o in offers)))
        return Masks(transcript, [self._pair(offer) for offer in offers if offer != self.offer])

    def _pair(self, other: Offer) -> Pair:
        secret = self._key.exchange(X25519PublicKey.from_public_bytes(other.key))
        return Pair(secret, adds=self.offer.member < other.member)
