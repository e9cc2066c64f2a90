"""The settings of a sales job."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedkg.service.settings import Settings
from fedkg.tables.names import key

# Names in the shared state.
TEACHER, PRIOR_MEAN, PRIOR_STD_FACTOR = "teacher", "profile.mean", "profile.spread"
CATEGORY_SUMS, CATEGORY_PRECISION, CATEGORY_UNITS = "category.sums", "category.precision", "category.units"
MIN_STD_FACTOR = 0.25  # Tuned.

Frequency = Literal["daily", "weekly", "monthly", "four-weekly", "quarterly"]
PERIOD_NAMES: dict[Frequency, str] = {
    "daily": "day",
    "weekly": "week",
    "four-weekly": "four-week period",
    "monthly": "month",
    "quarterly": "quarter",
}
Name = Annotated[str, Field(min_length=1, max_length=200)]
Country = Annotated[str, Field(pattern=r"^[A-Za-z]{2,3}(-[A-Za-z0-9 ]{1,30})?$")]
_DEFAULT_HORIZON = {"daily": 28, "weekly": 8, "four-weekly": 6, "monthly": 6, "quarterly": 4}


class SharedColumn(Settings):
    """A column that all silos encode alike. Nothing here may be read from a silo's values."""

    name: Name
    kind: Literal["number", "text"]
    low: float = -1e9
    high: float = 1e9
    """Numbers are clipped to [low, high]."""
    buckets: int = Field(default=8, ge=1, le=64)
    """Text is hashed into this many indicators."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"column {self.name!r} needs low below high")
        return self

    @property
    def width(self) -> int:
        """The number of input channels. A number has two: its value, and whether it is blank."""
        return 2 if self.kind == "number" else self.buckets


def _check_country(country: str) -> None:
    import holidays

    code, _, region = country.upper().partition("-")
    try:
        # The package would take any of its own names for a country.
        if code not in holidays.registry.EntityLoader.get_country_codes():
            raise NotImplementedError
        holidays.country_holidays(code, subdiv=region or None)
    except NotImplementedError:
        raise ValueError(
            f"no holidays are known for {country!r}; give an ISO code, as in DE or DE-BY"
        ) from None


class SalesSettings(Settings):
    frequency: Frequency = "daily"
    horizon: int | None = Field(default=None, ge=1, le=366)
    """Periods ahead that the models learn to forecast. By default 28 days, 8 weeks, 4 quarters, or else 6."""
    known_ahead: tuple[Name, ...] = Field(default=(), max_length=64)
    """Every other column is past-only: it is read only for periods before a forecast."""
    shared: tuple[SharedColumn, ...] = Field(default=(), max_length=64)
    category: Name | None = None
    """A shared text column, such as the department, by which yearly shapes and effects are released."""
    category_buckets: int = Field(default=1024, ge=1, le=4096)
    """Its labels are hashed into this many groups. Empty ones cost no accuracy."""
    holidays: tuple[Country, ...] = Field(default=(), max_length=16)
    """Countries or regions, such as DE or DE-BY, whose public holidays the personal models may use."""
    rounds: int = Field(default=6, ge=1, le=200)
    steps: int = Field(default=4, ge=1, le=100)
    """The teacher's steps in each round."""
    refit_each_round: bool = False
    """Silos fit students after every round of the teacher, and not only after the last."""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        names = [key(column.name) for column in self.shared]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"shared column {repeated[0]!r} is declared twice")
        if "sales" in (*names, *map(key, self.known_ahead)):
            raise ValueError("sales is what is forecast, so it cannot be a shared or known-ahead column")
        if sum(column.width for column in self.shared) > 512:
            raise ValueError("the shared columns need more than 512 inputs; use fewer columns or buckets")
        if self.category and self.category_column is None:
            raise ValueError(f"the category {self.category!r} must be a shared text column")
        for country in self.holidays:
            _check_country(country)
        return self

    @property
    def category_column(self) -> str | None:
        """The category as `shared` spells it."""
        texts = (column.name for column in self.shared if column.kind == "text")
        return next((name for name in texts if self.category and key(name) == key(self.category)), None)

    def is_known_ahead(self, name: str) -> bool:
        return key(name) in map(key, self.known_ahead)

    @property
    def periods_ahead(self) -> int:
        return self.horizon or _DEFAULT_HORIZON[self.frequency]
