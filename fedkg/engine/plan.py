"""A job's plan: stages of rounds of steps, and the part of the privacy budget that each step takes."""

import math
from collections.abc import Sequence

from fedkg.task.stage import Stage, Step

# A lost step must be cheap. k releases with sqrt(k) times the noise average to the same thing as one.
MAX_SHARE = 0.05


def lay_out(stages: Sequence[Stage], groups: int = 1) -> list[Step]:
    """Number the steps and divide the budget so that no group's shares add up to more than 1."""
    # fsum, because `sum` rounds differently from Python 3.12 on, and all sides must agree to the bit.
    positions = [(s, r, p) for s in stages for r in range(s.rounds) for p in range(s.steps)]
    weight = math.fsum(stage.weight for stage in stages if stage.total_steps)
    shares = [min(groups * s.weight / weight / s.total_steps, MAX_SHARE) for s, _, _ in positions]
    excess = max(1.0, *(math.fsum(shares[group::groups]) for group in range(groups)))
    return [
        Step(
            index=i, stage=stage, round=round_, position=position, group=i % groups, share=shares[i] / excess
        )
        for i, (stage, round_, position) in enumerate(positions)
    ]
