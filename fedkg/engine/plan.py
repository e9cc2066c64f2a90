"""A job's plan: stages of rounds of steps, and the part of the privacy budget that each step takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# A lost step must be cheap. k releases with sqrt(k) times the noise average to the same thing as one.
LARGEST_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: str
    rounds: int
    steps: int
    """Steps in each round. A step is one release by every member of the cohort."""
    weight: float
    """The stage's claim on the job's mu², relative to the other stages."""
    clip: float = 1.0
    """The largest L2 norm of one unit's gradient or statistic."""
    personalise: bool = False
    """Silos refit their personal models after each round. They always do after the job's last step."""


@dataclass(frozen=True, kw_only=True)
class Step:
    index: int
    """The step's place in the whole plan, from 0."""
    stage: Stage
    round: int
    position: int
    """The step's place in its round, from 0."""
    group: int
    share: float
    """The part of the job's mu² that this step costs the units in its group."""

    @property
    def in_stage(self) -> int:
        """How many steps of this stage came before."""
        return self.round * self.stage.steps + self.position

    @property
    def ends_round(self) -> bool:
        return self.position == self.stage.steps - 1

    @property
    def ends_stage(self) -> bool:
        return self.ends_round and self.round == self.stage.rounds - 1


def lay_out(stages: Sequence[Stage], groups: int = 1) -> list[Step]:
    """Number the steps and divide the budget so that no group's shares add up to more than 1."""
    # fsum, because `sum` rounds differently from Python 3.12 on, and all sides must agree to the bit.
    places = [(s, r, p) for s in stages for r in range(s.rounds) for p in range(s.steps)]
    weight = math.fsum(stage.weight for stage in stages if stage.rounds * stage.steps)
    shares = [min(groups * s.weight / weight / (s.rounds * s.steps), LARGEST_SHARE) for s, _, _ in places]
    excess = max(1.0, *(math.fsum(shares[group::groups]) for group in range(groups)))
    return [
        Step(
            index=i, stage=stage, round=round_, position=position, group=i % groups, share=shares[i] / excess
        )
        for i, (stage, round_, position) in enumerate(places)
    ]
