"""A personal model's folder: the task's own files, and a card that says what they are."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AwareDatetime, Field

from fedkg.checksums import check_checksums, write_checksums
from fedkg.errors import InputError
from fedkg.files import replacing
from fedkg.guarantee import Guarantee
from fedkg.settings import Settings
from fedkg.tasks import Task
from fedkg.tasks.interface import Fit

_CARD = "model.json"


class ModelCard(Settings):
    format: Literal[1] = 1
    task: str
    method: str
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    guarantee: Guarantee | None
    """What protected the silo's units in the shared track. None for methods without privacy."""
    metric: str
    scores: dict[str, float]
    readings: dict[str, float]
    newest_row: str | None = None
    """ISO 8601. Set by a silo, whose dashboard shows how fresh its data is."""

    @classmethod
    def of(cls, fit: Fit, *, task: str, method: str, guarantee: Guarantee | None) -> Self:
        def measured(values: Any) -> dict[str, float]:
            """A silo with nothing to validate on has scores that are not numbers."""
            return {name: float(value) for name, value in values.items() if abs(value) < float("inf")}

        return cls(
            task=task,
            method=method,
            guarantee=guarantee,
            metric=fit.metric,
            scores=measured(fit.scores),
            readings=measured(fit.readings),
        )


def save(folder: Path, fit: Fit, card: ModelCard) -> None:
    with replacing(folder) as draft:
        draft.mkdir()
        fit.model.save(draft)
        (draft / _CARD).write_text(card.model_dump_json(indent=2), encoding="utf-8")
        write_checksums(draft)


def read_card(folder: str | Path) -> ModelCard:
    path = Path(folder, _CARD)
    try:
        return ModelCard.parse(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{folder} is not a model's folder: {_CARD}: {error.strerror}") from None


def load(folder: str | Path, task: str | None = None) -> Any:
    """Open a personal model, and refuse one of another task than `task`."""
    card = read_card(folder)
    if task not in (None, card.task):
        raise InputError(f"{folder} holds a {card.task} model, not a {task} model")
    check_checksums(Path(folder))
    return Task(card.task).personal.load(Path(folder))
