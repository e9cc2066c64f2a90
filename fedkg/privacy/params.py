"""The parameters of one release: its clip norm, its noise, and its fixed-point encoding.

Noised values are rounded to multiples of `grid`, and sent as *words*: integers of 32 or 64 bits. Coordinator
and silos compute the parameters independently, with arithmetic that IEEE 754 rounds the same everywhere.

Rounding after the noise costs no privacy, even though each silo rounds its own share. A silo sends x + sZ,
rounded, whose characteristic function on [-π, π] is that of x + sZ + U, with U uniform over one step, but for
aliases below exp(-(πs)² / 2). For s >= 16 that is under 1e-500. Characteristic functions multiply, so the
honest silos' total is distributed as the sum of their x, all their Gaussian noise and some U's, rounded.
That is the Gaussian mechanism, post-processed. So the grid need only be fine beside the noise.
"""

import math
import struct
from dataclasses import astuple, dataclass

from fedkg.errors import RefusedError
from fedkg_crypto.noise import LARGEST_DEVIATE

# A noise share's sigma in grid steps. At the narrowest, rounding adds 0.03% to the variance. At the widest,
# float64 still resolves 2**-37 of a step.
_NARROWEST, _WIDEST = 2**4, 2**12
# Dividing by the grid moves each of two neighbouring sums by at most 2**-52 of 2**28 clips.
_DIVISION_MARGIN = 1 + 2.0**-22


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
        return self.clip / self.grid * _DIVISION_MARGIN

    @property
    def share_deviation(self) -> float:
        """In grid steps. The shares of those who do not collude make up the whole variance."""
        return self.noise_multiplier * self.sensitivity / math.sqrt(self.members - self.colluders)

    @property
    def total_deviation(self) -> float:
        """In real units, with each member's rounding."""
        return math.sqrt(self.members * (self.share_deviation**2 + 1 / 12)) * self.grid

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
    noise_multiplier = 1 / math.sqrt(cost)
    spread = noise_multiplier / math.sqrt(members - colluders)
    reach = (max_units + members * LARGEST_DEVIATE * spread) * _DIVISION_MARGIN
    for bits in (32, 64):
        span = min((2 ** (bits - 1) - members - 1) / reach, _WIDEST / spread)
        if span * spread >= _NARROWEST:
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
    raise RefusedError(f"no grid holds {max_units:,} units at noise multiplier {noise_multiplier:.3g}")
