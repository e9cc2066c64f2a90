"""The model card: what a personal model is, how it scored, and what protected its training."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, ConfigDict, Field

from fedkg.errors import InputError
from fedkg.privacy.guarantee import Guarantee
from fedkg.service.settings import Settings

CARD_FILE = "model.json"


class ModelCard(Settings):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: Literal[1] = 1
    task: str
    method: str
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    guarantee: Guarantee | None
    """Covers every job that the model descends from. None for methods without privacy."""
    own_guarantee: Guarantee | None = None
    """Set by a silo: the most that jobs so far have cost any one of its own units. It stops at their cap."""
    metric: str
    scores: dict[str, float]
    metrics: dict[str, float] = Field(alias="readings")
    """Training losses, and the weights that validation chose."""
    newest_row: str | None = None
    """ISO 8601. Set by a silo, whose dashboard shows how fresh its data is."""


def read_card(folder: str | Path) -> ModelCard:
    path = Path(folder, CARD_FILE)
    try:
        return ModelCard.parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{folder} is not a model's folder: {CARD_FILE}: {error.strerror}") from None
