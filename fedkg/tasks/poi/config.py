"""The settings of a next-place job."""

from pydantic import Field

from fedkg.service.settings import Settings


class PlaceSettings(Settings):
    rounds: int = Field(default=5, ge=1, le=200)
    steps: int = Field(default=4, ge=1, le=100)
    """The shared recommender's steps in each round."""
    stgan: bool = True
    """Without it there are no synthetic data, and so no GKD either."""
    gkd: bool = True
    pkd: bool = True
    local_stgan: bool = False
    """Each silo tunes a private ST-GAN, whose check-ins PKD also learns from."""
    refit_each_round: bool = False
    """Silos fit personal models after every round of the recommender, and not only after the last."""
