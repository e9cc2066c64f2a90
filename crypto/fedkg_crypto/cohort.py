"""How the members of a cohort agree on pairwise secrets through a coordinator that they do not trust.

Each member signs a fresh X25519 key together with the job's hash, the member list and its running total.
The secrets stay in memory and are never shared or reconstructed: when a member leaves, the rest start again.

An offer also carries one sighting for each other member. A member accepts no key without its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedkg_crypto.errors import SecurityError
from fedkg_crypto.hashing import framed, sha256
from fedkg_crypto.identity import Identity, IdentityKey
from fedkg_crypto.masks import Masks, Pair
from fedkg_crypto.tally import MARK_BYTES, Tally

MAX_TALLIES = 8
"""In one sighting. A member that was never restored or copied has one."""


@dataclass(frozen=True)
class Sighting:
    """The latest totals that a witness has seen one member sign.

    It has a signature of its own, so that each member can be sent only the sightings of itself.
    """

    tallies: Sequence[Tally]
    signature: bytes


@dataclass(frozen=True)
class Offer:
    member: Identity
    key: bytes
    tally: Tally
    signature: bytes
    sightings: Mapping[Identity, Sighting] = field(default_factory=dict, compare=False)

    def verify(self, job: bytes, members: Sequence[Identity], receivers: Sequence[Identity]) -> None:
        """`receivers` are the members whose sightings must be there."""
        self.member.verify(self.signature, _statement(job, members, self.key, self.tally))
        if not self.tally.is_signed_by(self.member):
            raise SecurityError(f"{self.member.fingerprint} did not sign its total")
        for receiver in set(receivers) - {self.member}:
            sighting = self.sightings.get(receiver)
            if sighting is None or len(sighting.tallies) > MAX_TALLIES:
                raise SecurityError(f"the offer of {self.member.fingerprint} lacks a valid sighting")
            self.member.verify(sighting.signature, _sighting_statement(self.key, receiver, sighting.tallies))
        try:
            X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(self.key))
        except ValueError:
            # A point of low order would make the pair's secret known to everyone.
            raise SecurityError(f"{self.member.fingerprint} offers an unusable key") from None

    def addressed_to(self, receiver: Identity) -> "Offer":
        """Without the sightings of others, which would make a cohort's message grow as its size squared."""
        own = self.sightings.get(receiver)
        return replace(self, sightings={receiver: own} if own else {})


def _statement(job: bytes, members: Sequence[Identity], key: bytes, tally: Tally) -> bytes:
    return framed(b"fedkg cohort 2", job, key, tally.raw, *(member.raw for member in sorted(members)))


def _sighting_statement(key: bytes, member: Identity, tallies: Sequence[Tally]) -> bytes:
    """The witness's fresh key ties it to one cohort, so that an older sighting cannot take its place."""
    return framed(b"fedkg sighting 1", key, member.raw, *(tally.raw for tally in tallies))


class Handshake:
    """One member's side. The caller must already have approved every identity in `members`.

    `tally` is the member's own and `seen` holds the others'. Without them it has spent and seen nothing.
    """

    def __init__(
        self,
        own: IdentityKey,
        job: bytes,
        members: Sequence[Identity],
        *,
        tally: Tally | None = None,
        seen: Mapping[Identity, Sequence[Tally]] | None = None,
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
        tally = tally or Tally.sign(own, 0, 0, [bytes(MARK_BYTES)])
        shown = {other: (seen or {}).get(other, ()) for other in members if other != own.identity}
        sightings = {
            other: Sighting(tallies, own.sign(_sighting_statement(public, other, tallies)))
            for other, tallies in shown.items()
        }
        signature = own.sign(_statement(job, members, public, tally))
        self.offer = Offer(own.identity, public, tally, signature, sightings)

    def complete(self, offers: Sequence[Offer]) -> Masks:
        offers = sorted(offers, key=lambda offer: offer.member)
        if [offer.member for offer in offers] != self._members or self.offer not in offers:
            raise SecurityError("the signed keys are not those of the proposed members")
        if len({offer.key for offer in offers}) != len(offers):
            raise SecurityError("two members offer the same key")
        for offer in offers:
            offer.verify(self._job, self._members, [self.offer.member])
        transcript = sha256(framed(self._job, *(framed(o.member.raw, o.key, o.signature) for o in offers)))
        return Masks(transcript, [self._pair(offer) for offer in offers if offer != self.offer])

    def _pair(self, other: Offer) -> Pair:
        secret = self._key.exchange(X25519PublicKey.from_public_bytes(other.key))
        return Pair(secret, adds=self.offer.member < other.member)
