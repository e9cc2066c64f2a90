"""A personal model, the result of fitting one, and the rule for promoting it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fedkg.errors import InputError
from fedkg.privacy.guarantee import Guarantee, in_brief
from fedkg.storage.checksums import write_checksums
from fedkg.storage.files import replacing
from fedkg.task.card import CARD_FILE, ModelCard


@dataclass(frozen=True, kw_only=True)
class Erasures:
    """The users or series that a silo had forgotten at one moment."""

    contains: Callable[[str], bool]
    count: int
    columns: Mapping[str, str]
    """`ReadOptions.columns` of the silo's file, which say where the ids are."""
    current: Callable[[], Any]
    """Gives the model with those that are forgotten by now."""


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    """A silo's personal model. Subclasses are frozen dataclasses with `eq=False, repr=False`."""

    card: ModelCard | None = field(default=None, kw_only=True)
    """Its task, method, scores and privacy guarantee. `fedkg.load` and `fedkg.simulate` set it."""
    erasures: Erasures | None = field(default=None, kw_only=True)
    """Set on a model in a silo's own folder. No answer may read these units' rows from a history."""

    def without(self, forgotten: Callable[[str], bool]) -> Self:
        """The model less whatever it stores by unit, for use until a refit. By default it stores nothing."""
        return self

    def current(self) -> Self:
        """The model less the units that its silo has forgotten since it was loaded. Answer with this one."""
        model: Self = self.erasures.current() if self.erasures else self
        return model

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Write the task's own files into an empty folder."""

    def save(self, folder: str | Path) -> None:
        """Save the model so that `fedkg.load` opens it.

        Args:
            folder: A new or empty folder, or an earlier model's, which is replaced.
        """
        folder = Path(folder)
        if self.card is None:
            raise InputError("this model has no card; save one from fedkg.simulate or fedkg.load")
        if (
            folder.exists()
            and not (folder / CARD_FILE).exists()
            and (folder.is_file() or any(folder.iterdir()))
        ):
            raise InputError(f"{folder} holds something other than a model; choose a new or empty folder")
        with replacing(folder) as draft:
            draft.mkdir()
            self.current().write(draft)
            (draft / CARD_FILE).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")
            write_checksums(draft)

    def with_card(self, card: ModelCard) -> Self:
        return replace(self, card=card)

    def __repr__(self) -> str:
        if self.card is None:
            return f"<{type(self).__name__}>"
        return f"<{type(self).__name__} {self.card.method}, {in_brief(self.card.guarantee)}>"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A new model's score beside the previous model's, on validation rows that neither was trained on."""

    metric: str
    new: float
    previous: float
    margin: float
    """How much worse the new score may be by chance alone."""
    higher_is_better: bool

    @property
    def is_worse(self) -> bool:
        """False where a score is NaN because there was nothing to validate on."""
        loss = self.previous - self.new if self.higher_is_better else self.new - self.previous
        return loss > self.margin

    def scores(self) -> dict[str, Any]:
        """As JSON values."""
        return {"metric": self.metric} | _finite({"new": self.new, "previous": self.previous})


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A personal model, and how it did on the silo's own latest rows. None of this leaves the silo."""

    model: Model
    metric: str
    """What `scores` measure, such as "Acc@1"."""
    scores: Mapping[str, float]
    """A naive baseline's under its own name, then `shared` where there is one, then `personal`."""
    comparison: Comparison | None = None
    """None if there was no previous model."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Training losses, such as `pkd_loss`, and the weights that validation chose."""

    @property
    def promotable(self) -> bool:
        """Whether it should take the previous model's place."""
        return self.comparison is None or not self.comparison.is_worse

    def carded(
        self,
        *,
        task: str,
        method: str,
        guarantee: Guarantee | None,
        own_guarantee: Guarantee | None = None,
        newest_row: str | None = None,
    ) -> Model:
        """The model with its card, ready to be saved."""
        card = ModelCard(
            task=task,
            method=method,
            guarantee=guarantee,
            own_guarantee=own_guarantee,
            metric=self.metric,
            scores=_finite(self.scores),
            metrics=_finite(self.metrics),
            newest_row=newest_row,
        )
        return self.model.with_card(card)


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    """A silo with nothing to validate on has NaN scores, which JSON cannot hold."""
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
