"""The modules that a task's folder must hold. A task knows nothing of networks, keys or noise."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pydantic import BaseModel

    from fedkg.plan import Stage
    from fedkg.reports.section import Section
    from fedkg.settings import Settings as TaskSettings
    from fedkg.tables.options import ReadOptions
    from fedkg.tables.split import Splittable
    from fedkg.track import SharedTrack as Track
    from fedkg.track import State
    from fedkg.unit import Units

METHODS = ("private", "alone", "pooled", "fedavg", "published")


class Table(Protocol):
    """All of one silo's rows."""

    @property
    def options(self) -> ReadOptions:
        """The options that it was read with, and every format and type that reading settled."""


class Model(Protocol):
    def save(self, folder: Path) -> None:
        """Write all that the model needs into an empty folder."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What is public about a job."""

    settings: Any
    public: Any
    seed: int


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A personal model, and how it did on the silo's own latest rows. None of this leaves the silo."""

    model: Model
    metric: str
    """What `scores` measure, such as "Acc@1"."""
    scores: Mapping[str, float]
    """A naive baseline's under its own name, then `shared` where there is one, then `personal`."""
    no_worse: bool = True
    """Whether it did at least as well as the previous model. Only then is it promoted."""
    readings: Mapping[str, float] = field(default_factory=dict)
    """Losses, such as `pkd_loss`, and the weights that validation chose."""


class SpecModule(Protocol):
    """`spec.py`. Loads no torch and no numpy."""

    VERSION: int
    """Rises when an older release would compute something else from the same job."""
    UNIT: str
    """The privacy unit in words."""
    PUBLIC_FILE: str | None
    """The name of the public table in a data folder, if the task has one."""
    Settings: type[TaskSettings]
    """Has a default and a bound for everything, and a field `rounds`."""

    def stages(self, settings: Any) -> Sequence[Stage]: ...


class DataModule(Protocol):
    """`data.py`. Loads no torch."""

    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> Table:
        """Read a file or data frame. Unless `strict`, no row's content can raise or affect another unit."""

    def describe(self, table: Any, public: Any = None) -> dict[str, Any]:
        """What was understood and set aside, as JSON values: at least rows, units, first and last."""

    def without(self, table: Any, forgotten: Callable[[str], bool]) -> Table:
        """The table less the units for whose id `forgotten` is true."""

    def pack_public(self, source: Any, options: ReadOptions | None = None) -> bytes:
        """The public table in the form that a job pins by its hash. `source` is None if the task has none."""

    def open_public(self, packed: bytes) -> Any: ...

    def suggest_settings(self, tables: Iterable[Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, completed from the tables' headers and formats, for `demo` and `simulate`."""

    def units(self, table: Any, context: Context) -> Units: ...


class SharedModule(Protocol):
    """`shared`. Must not import the personal track."""

    SharedTrack: Callable[[Context], Track]


class PersonalModule(Protocol):
    """`personal`."""

    def fit(self, table: Any, context: Context, state: State | None, previous: Any | None) -> Fit:
        """Train a personal model. `state` lacks the coordinator's part, and is None for a silo on its own."""

    def load(self, folder: Path) -> Model: ...


class BaselinesModule(Protocol):
    """`baselines`: the methods without privacy, which only `simulate` runs."""

    def train(
        self,
        method: str,
        tables: Mapping[str, Any],
        context: Context,
        train_shared: Callable[[Sequence[Any]], State],
    ) -> Mapping[str, Fit]:
        """Run `alone`, `pooled`, `fedavg` or `published`.

        `train_shared` runs the job's plan over some tables with no clipping and no noise.
        """


class ExampleModule(Protocol):
    """`example.py`."""

    def write_example(self, folder: Path) -> dict[str, Any]:
        """Fill a data folder with seeded synthetic silos, and return the settings that go with them."""


class ReportModule(Protocol):
    """`report.py`."""

    def released_sections(self, context: Context, state: State) -> list[Section]:
        """What can be shown from the shared track alone."""

    def silo_sections(self, context: Context, silos: Mapping[str, tuple[Any, Any]]) -> list[Section]:
        """What needs each silo's (table, model), and so is shown only to someone who holds them all."""

    def sample(self, table: Any, model: Any) -> Section:
        """A few answers as a small table, for the end of the demo."""


class ServingModule(Protocol):
    """`serving.py`: the task's HTTP endpoint."""

    ROUTE: str
    Request: type[BaseModel]
    Response: type[BaseModel]

    def answer(self, model: Any, table: Any, request: Any) -> BaseModel:
        """`table` is the silo's data, for a request that names a known unit and carries no history."""


class SplitModule(Protocol):
    """`split.py`: what `fedkg split` deals into silos."""

    DEFAULT_BY: str

    def splittable(self, source: Any, options: ReadOptions) -> Splittable: ...
