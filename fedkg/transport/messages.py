"""Between the engine's values and their protobuf messages."""

from dataclasses import asdict, fields

from fedkg.privacy.params import ReleaseParams
from fedkg_crypto.cohort import Offer
from fedkg_crypto.identity import Identity
from fedkg_proto import fedkg_pb2 as wire


def offer_to_wire(offer: Offer) -> wire.Offer:
    return wire.Offer(identity=offer.member.raw, key=offer.key, signature=offer.signature)


def offer_from_wire(offer: wire.Offer) -> Offer:
    return Offer(Identity(offer.identity), offer.key, offer.signature)


def params_to_wire(params: ReleaseParams) -> wire.ReleaseParams:
    return wire.ReleaseParams(**asdict(params))


def params_from_wire(params: wire.ReleaseParams) -> ReleaseParams:
    return ReleaseParams(**{field.name: getattr(params, field.name) for field in fields(ReleaseParams)})
