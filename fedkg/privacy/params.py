"""The parameters of one release: its clip norm, its noise, and its fixed-point encoding.

Values are rounded to multiples of `grid`, and sent as *words*: integers of 32 or 64 bits. Coordinator and
silos compute the parameters independently, with arithmetic that IEEE 754 rounds the same everywhere.
"""

import math
import struct
from dataclasses import astuple, dataclass

from fedkg.errors import RefusedError
from fedkg_crypto.noise import LARGEST_DEVIATE

# Rounding adds sqrt(size) grid steps to the sensitivity. These bound the clip norm, as a multiple of that.
_COARSEST, _FINEST = 100, 10_000
# A noise share's sigma in grid steps: wide enough to act as a Gaussian, narrow enough for float64.
_NARROWEST, _WIDEST = 2**8, 2**24


@dataclass(frozen=True, kw_only=True)
class ReleaseParams:
    step: int
    group: int
    size: int
    members: int
    colluders: int
    bits: int
    clip: float
    noise_multiplier: float
    grid: float
    """The real value of one integer step."""

    @property
    def cost(self) -> float:
        """In mu², as in Gaussian differential privacy."""
        return 1 / (self.noise_multiplier * self.noise_multiplier)

    @property
    def sensitivity(self) -> float:
        """In grid steps."""
        return self.clip / self.grid + math.sqrt(self.size)

    @property
    def share_deviation(self) -> float:
        """In grid steps. The shares of those who do not collude make up the whole variance."""
        return self.noise_multiplier * self.sensitivity / math.sqrt(self.members - self.colluders)

    @property
    def total_deviation(self) -> float:
        """In real units."""
        return self.share_deviation * math.sqrt(self.members) * self.grid

    def request(self, model: bytes) -> bytes:
        """All that the members must agree on for their masks to cancel."""
        return struct.pack(">6Q3d", *astuple(self)) + model


def choose_params(
    *,
    step: int,
    group: int,
    size: int,
    members: int,
    colluders: int,
    clip: float,
    cost: float,
    max_units: int,
) -> ReleaseParams:
    """Choose the narrowest word, then the finest grid, in which `max_units` and the noise cannot overflow."""
    if members <= colluders:
        raise RefusedError(f"a cohort of {members} cannot tolerate {colluders} colluding silos")
    noise_multiplier, rounding = 1 / math.sqrt(cost), math.sqrt(size)
    spread = noise_multiplier / math.sqrt(members - colluders)
    noise_reach = members * LARGEST_DEVIATE * spread
    fewest = math.ceil(max(_COARSEST * rounding, _NARROWEST / spread))
    for bits in (32, 64):
        headroom = (2 ** (bits - 1) - members - 1 - noise_reach * rounding) / (max_units + noise_reach)
        span = math.floor(min(headroom, _WIDEST / spread - rounding, max(fewest, _FINEST * rounding)))
        if span >= fewest:
            return ReleaseParams(
                step=step,
                group=group,
                size=size,
                members=members,
                colluders=colluders,
                bits=bits,
                clip=clip,
                noise_multiplier=noise_multiplier,
                grid=clip / span,
            )
    raise RefusedError(
        f"no grid holds {size:,} values from {max_units:,} units at noise multiplier {noise_multiplier:.3g}; "
        "raise epsilon, or lower the rounds or the bound on units"
    )
