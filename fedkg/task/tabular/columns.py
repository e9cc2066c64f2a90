"""What a job declares about a table's columns. Nothing here may be read from a silo's values."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedkg.service.settings import Settings
from fedkg.tables.names import key

Objective = Literal["binary", "multiclass", "regression"]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Label = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]

LARGEST_NUMBER = 1e15
DEFAULT_RANGE = (-1e9, 1e9)
_MAX_CATEGORIES = 4096
_MAX_WEIGHTS, _MAX_WEIGHTS_PER_ROW = 100_000, 2000

Bound = Annotated[float, Field(ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]


@dataclass(frozen=True)
class Number:
    """A shared column of numbers, which are clipped to the range from `low` to `high`."""

    low: float = DEFAULT_RANGE[0]
    high: float = DEFAULT_RANGE[1]


@dataclass(frozen=True, kw_only=True)
class Text:
    """A shared column of text. Give one of the three; with none, it is hashed into 64 buckets."""

    values: list[str] | tuple[str, ...] = ()
    """Its categories. All other text counts as one further category."""
    buckets: int | None = None
    """Hash the text into this many categories."""
    features: int | None = None
    """`TabularTask.features` turns each text into this many numbers."""


class SharedColumn(Settings):
    """A `Number` or a `Text` with its name, as a job holds it."""

    name: Name
    kind: Literal["number", "text"]
    low: Bound = DEFAULT_RANGE[0]
    high: Bound = DEFAULT_RANGE[1]
    values: tuple[Label, ...] = Field(default=(), max_length=_MAX_CATEGORIES)
    buckets: int | None = Field(default=None, ge=1, le=_MAX_CATEGORIES)
    features: int | None = Field(default=None, ge=1, le=4096)

    @model_validator(mode="after")
    def _check(self) -> Self:
        ways = sum(map(bool, (self.values, self.buckets, self.features)))
        if self.low >= self.high:
            raise ValueError(f"column {self.name!r} needs low below high")
        if self.kind == "number" and ways:
            raise ValueError(f"column {self.name!r} holds numbers, so it takes only low and high")
        if self.kind == "text" and (ways > 1 or (self.low, self.high) != DEFAULT_RANGE):
            raise ValueError(f"column {self.name!r} holds text, so it takes one of values and buckets")
        if len(set(self.values)) < len(self.values):
            raise ValueError(f"column {self.name!r} lists a value twice")
        return self

    @property
    def categories(self) -> int:
        """Of a text column. The first is the blank, and with `values` the last is all other text."""
        return len(self.values) + 2 if self.values else (self.buckets or 64) + 1


class Declaration(Settings):
    """What is predicted, and from which of the columns that the silos have in common."""

    target: Name = "label"
    objective: Objective = "binary"
    classes: tuple[Label, ...] = Field(default=(), max_length=100)
    """For `binary`, the negative class and then the positive one; by default 0 and 1."""
    target_range: tuple[Bound, Bound] = DEFAULT_RANGE
    """For `regression`. The shared model learns targets that are clipped to it."""
    shared: tuple[SharedColumn, ...] = Field(default=(), max_length=200)

    @model_validator(mode="after")
    def _check_declaration(self) -> Self:
        names = [key(column.name) for column in self.shared]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"shared column {repeated[0]!r} is declared twice")
        if key(self.target) in names:
            raise ValueError(f"{self.target} is what is predicted, so it cannot be a shared column")
        if key("unit_id") in (*names, key(self.target)):
            raise ValueError("unit_id names the users, so it can be neither the target nor a shared column")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes lists a class twice")
        if self.objective == "multiclass" and len(self.classes) < 2:
            raise ValueError('multiclass needs its classes, as in classes = ["low", "middle", "high"]')
        if self.objective == "binary" and len(self.classes) not in (0, 2):
            raise ValueError('binary takes two classes; for more, set objective = "multiclass"')
        if self.objective == "regression" and self.classes:
            raise ValueError("regression takes no classes")
        if self.objective != "regression" and self.target_range != DEFAULT_RANGE:
            raise ValueError("target_range is only for regression")
        if self.target_range[0] >= self.target_range[1]:
            raise ValueError("target_range needs its low end below its high end")
        if self.outputs * sum(column.categories for column in self.texts) > _MAX_WEIGHTS:
            raise ValueError(f"classes times categories exceeds {_MAX_WEIGHTS:,}; declare fewer of either")
        if self.outputs * len(self.shared) > _MAX_WEIGHTS_PER_ROW:
            raise ValueError(
                f"classes times columns exceeds {_MAX_WEIGHTS_PER_ROW:,}; declare fewer of either"
            )
        return self

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.objective == "multiclass" else 1

    @property
    def numbers(self) -> list[SharedColumn]:
        return [column for column in self.shared if column.kind == "number"]

    @property
    def texts(self) -> list[SharedColumn]:
        """The text columns that are categories."""
        return [column for column in self.shared if column.kind == "text" and not column.features]

    @property
    def featured(self) -> list[SharedColumn]:
        """The text columns that go through `TabularTask.features`."""
        return [column for column in self.shared if column.features]


class TrainingSettings(Settings):
    rounds: int = Field(default=6, ge=1, le=200)
    steps: int | None = Field(default=None, ge=1, le=100)
    """In each round. By default 4, or 10 for a task's own model."""
    learning_rate: float = Field(default=0.03, gt=0, le=10)
    """Adam's, for a task's own model. It falls linearly to 0."""
