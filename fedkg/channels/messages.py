"""Between the engine's values and their protobuf messages."""

from dataclasses import asdict, fields

from fedkg.privacy.terms import Terms
from fedkg_crypto.cohort import Offer
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire


def offer_to_wire(offer: Offer) -> wire.Offer:
    return wire.Offer(identity=offer.member.raw, key=offer.key, signature=offer.signature)


def offer_from_wire(offer: wire.Offer) -> Offer:
    return Offer(Identity(offer.identity), offer.key, offer.signature)


def terms_to_wire(terms: Terms) -> wire.Terms:
    return wire.Terms(**asdict(terms))


def terms_from_wire(terms: wire.Terms) -> Terms:
    return Terms(**{field.name: getattr(terms, field.name) for field in fields(Terms)})
