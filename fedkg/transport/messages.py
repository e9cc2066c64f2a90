"""Between the engine's values and their protobuf messages."""

from dataclasses import asdict, fields

from fedkg.privacy.params import ReleaseParams
from fedkg_crypto.cohort import Offer, Sighting
from fedkg_crypto.identity import Identity
from fedkg_crypto.tally import Tally
from fedkg_proto import fedkg_pb2 as wire


def offer_to_wire(offer: Offer) -> wire.Offer:
    sightings = (
        wire.Sighting(member=member.raw, tallies=[t.raw for t in seen.tallies], signature=seen.signature)
        for member, seen in offer.sightings.items()
    )
    return wire.Offer(
        identity=offer.member.raw,
        key=offer.key,
        signature=offer.signature,
        tally=offer.tally.raw,
        sightings=sightings,
    )


def offer_from_wire(offer: wire.Offer) -> Offer:
    sightings = {
        Identity(seen.member): Sighting([*map(Tally, seen.tallies)], seen.signature)
        for seen in offer.sightings
    }
    return Offer(Identity(offer.identity), offer.key, Tally(offer.tally), offer.signature, sightings)


def params_to_wire(params: ReleaseParams) -> wire.ReleaseParams:
    return wire.ReleaseParams(**asdict(params))


def params_from_wire(params: wire.ReleaseParams) -> ReleaseParams:
    return ReleaseParams(**{field.name: getattr(params, field.name) for field in fields(ReleaseParams)})
