"""The settings and the plan of a next-place job."""

from pydantic import Field

from fedkg.engine.plan import Stage
from fedkg.service import settings as base
from fedkg.tasks.poi.stgan import spec as stgan

STATISTICS = "statistics"
RECOMMENDER = "recommender"


class Settings(base.Settings):
    rounds: int = Field(default=5, ge=1, le=200)
    steps: int = Field(default=8, ge=1, le=100)
    """The shared recommender's steps in each round."""
    stgan: bool = True
    """Without it there are no synthetic data, and so no GKD either."""
    gkd: bool = True
    pkd: bool = True
    refit_each_round: bool = False
    """Silos fit personal models after every round of the recommender, and not only after the last."""


def stages(settings: Settings) -> list[Stage]:
    return [
        Stage(name=STATISTICS, rounds=1, steps=7, weight=0.3),
        *(stgan.stages(settings.rounds, 0.1) if settings.stgan else ()),
        Stage(
            name=RECOMMENDER,
            rounds=settings.rounds,
            steps=settings.steps,
            weight=0.6,
            clip=0.15,
            personalise=settings.refit_each_round,
        ),
    ]
