"""The `Task` base class. A task knows nothing of networks, keys or noise.

A subclass's module should import little, since commands load it only to validate settings. Methods that
need torch import it when they run.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol

from typing_extensions import TypeVar

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tables.names import key
from fedkg.task.context import Context, PublicT
from fedkg.task.options import Option

if TYPE_CHECKING:
    from pydantic import BaseModel

    from fedkg.reports.section import Section
    from fedkg.tables.options import ReadOptions
    from fedkg.task.card import ModelCard
    from fedkg.task.earlier import Earlier
    from fedkg.task.model import Fit, Model
    from fedkg.task.split import Splittable
    from fedkg.task.stage import Stage, State
    from fedkg.task.trial import Joined, Trial
    from fedkg.task.units import NamedColumns, Units, UnitSpans

ColumnKind = Literal["number", "text", "time"]


class Table(Protocol):
    """All of one silo's rows."""

    @property
    def options(self) -> ReadOptions:
        """The options that it was read with, and every format and type that reading settled."""


SettingsT = TypeVar("SettingsT", bound=Settings, default=Any)
TableT = TypeVar("TableT", bound=Table, default=Any)
ModelT = TypeVar("ModelT", bound="Model", default=Any)


@dataclass(frozen=True, kw_only=True)
class Endpoint(Generic[TableT, ModelT]):
    """A task's HTTP route."""

    route: str
    request: type[BaseModel]
    response: type[BaseModel]
    answer: Callable[[ModelT, TableT, Any], BaseModel]
    """(model, the silo's table, request). The table serves a request that carries no history."""
    reads_table: Callable[[Any], bool] = lambda request: True
    """Where this is false of a request, `answer` may be given None for the table."""
    answer_many: Callable[[ModelT, TableT, Sequence[Any]], Sequence[BaseModel]] | None = None
    """Gives what `answer` would for each, but faster. The server then also groups concurrent requests."""
    read_history: Callable[[ModelT, Any, ReadOptions], TableT] | None = None
    """Reads the table for `fedkg serve`, if the model has a say in how. By default `Task.read` does."""
    summary: str = "Answer one request."
    example: Callable[[ModelT | None], dict[str, Any]] = lambda model: {}
    """A request that this model answers without a table. With None it is public, and names no column."""


class Task(ABC, Generic[SettingsT, PublicT, TableT, ModelT]):
    """Register a subclass under the entry-point group `fedkg.tasks`. The entry's name is the task's."""

    version = 1
    """Raise it when an older release would compute something else from the same job."""
    title = ""
    """The heading of its reports. By default, its name."""
    unit = "one user"
    """The privacy unit in words."""
    settings_class: type[SettingsT] = Settings  # type: ignore[assignment]
    """Has a default and a bound for every setting."""
    public_file: str | None = None
    """The name of the public table in a data folder, if the task has one."""
    reads_any_table = False
    """If so, `silo join` never takes a file to be for this task unless it is told so."""
    default_split = "random"
    """How `fedkg split` deals units into silos."""
    read_options: Sequence[Option] = ()
    """Options that `ReadOptions`, and every command that reads a table, take for this task's tables."""
    setting_options: Sequence[Option] = ()
    """Settings that have a flag of their own, beside `--set NAME=VALUE`."""
    column_kinds: Mapping[str, ColumnKind | None] = {}
    """Columns that `named_columns` gives as one kind only, or not at all. The rest are text or numbers."""

    slow_imports: Sequence[str] = ()
    """Libraries that its silos load late. `fedkg demo` loads them once for all of its processes."""
    curve_titles: Mapping[str, str] = {}
    """Plain words for the report's training curves, whose own titles are like "STAGE loss"."""

    def __init__(self, name: str) -> None:
        self.name = name

    # Data

    @abstractmethod
    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> TableT:
        """Read a file or data frame. Unless `strict`, no row's content can raise or affect another unit."""

    def unfit_for_jobs(self, table: TableT) -> str | None:
        """Why a silo may not register a table that a strict `read` took: its layout ties units together."""
        return None

    def check_simulated(self, tables: Sequence[TableT], settings: Mapping[str, Any]) -> None:
        """Refuse settings that suit none of the silos. Only `simulate` and `demo` see them all."""
        return

    @abstractmethod
    def units(self, table: TableT, context: Context[SettingsT, PublicT]) -> Units:
        """Cut a table into privacy units. A unit's rows must not depend on any other unit's."""

    @abstractmethod
    def without(self, table: TableT, forgotten: Callable[[str], bool]) -> TableT:
        """The table less the units for whose id `forgotten` is true."""

    def unit_identity(self, columns: Mapping[str, str]) -> tuple[str | None, str | None]:
        """What the units are, as in "user", and the table's own name for the column of their ids.

        `columns` is `ReadOptions.columns`, as registration settled it. A silo keeps the budgets of two
        data sets apart only if both state a kind and the kinds differ. Without a column, ids are not
        trusted to last, and every job is charged to every unit.
        """
        return None, columns.get("unit_id")

    def unit_spans(self, table: TableT) -> UnitSpans:
        """Each unit's id, as in `units`, with its number of rows and their times. The default has none."""
        from fedkg.task.units import UnitSpans

        ids: dict[str, None] = {}
        self.without(table, lambda unit: bool(ids.setdefault(unit)))
        return UnitSpans.undated(list(ids))

    def within(self, table: TableT, start: float, end: float) -> TableT:
        """The rows from `start` up to `end`, in seconds since 1970. Jobs that name a period need it."""
        raise self._lacks("dates, so a job cannot name a period")

    @property
    def has_dates(self) -> bool:
        return type(self).within is not Task.within

    def named_columns(self, table: TableT) -> NamedColumns:
        """The table's rows for statistics jobs. A cell's value must not depend on any other unit's rows."""
        raise self._lacks("columns that statistics can read")

    @property
    def has_named_columns(self) -> bool:
        return type(self).named_columns is not Task.named_columns

    def find_column(self, columns: Mapping[str, str], name: str, kind: ColumnKind) -> str | None:
        """Our name for the column that a job calls by ours or the table's, if `named_columns` gives it.

        `columns` is `ReadOptions.columns`, so the answer depends on the header and on no row.
        """
        found = ({key(theirs): ours for ours, theirs in columns.items()} | {key(c): c for c in columns}).get(
            key(name)
        )
        return found if found and self.column_kinds.get(found, kind) == kind else None

    def required_columns(self, settings: SettingsT) -> Sequence[str]:
        """Our names for the columns that a silo must have registered, or else it refuses the job."""
        return ()

    def describe(self, table: TableT, public: PublicT | None = None) -> dict[str, Any]:
        """What `data check` prints, as JSON values. `last` is the newest row's time in ISO 8601."""
        return {"columns": table.options.columns, "last": None}

    def pack_public(self, source: Any, options: ReadOptions | None = None) -> bytes:
        """The public table in the form that a job pins by its hash."""
        if source is not None:
            raise self._lacks("public table")
        return b""

    def beside_public(self, public: Any, options: ReadOptions) -> ReadOptions:
        """The options for a silo's table, where one command's `options` also serve the public table."""
        return options

    def open_public(self, packed: bytes) -> PublicT:
        """Parse what `pack_public` made. The bytes may come from anyone."""
        if packed:
            raise self._lacks("public table")
        return None  # type: ignore[return-value]

    def suggest_settings(self, tables: Iterable[TableT], given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, completed from the tables' headers and formats, for `demo` and `simulate`."""
        return dict(given)

    # The shared track

    @abstractmethod
    def stages(self, settings: SettingsT) -> Sequence[Stage]:
        """The job's stages, in order."""

    def earlier_stages(self, settings: SettingsT, version: int) -> Sequence[Stage] | None:
        """An earlier version's stages, if this one can use its finished jobs. They never run."""
        return None

    @abstractmethod
    def initial_state(
        self, context: Context[SettingsT, PublicT], earlier: Earlier[SettingsT, PublicT] | None
    ) -> State:
        """`earlier` is the job that this one starts from. `fedkg.task.pooling` combines their statistics."""

    def cannot_continue(self, settings: SettingsT, earlier: SettingsT) -> str | None:
        """Why a job cannot start from one with the `earlier` settings, as in "it has other columns".

        A task whose `initial_state` keeps the earlier weights overrides this, and returns None where it can.
        Otherwise new weights would be trained with the short steps that suit trained ones.
        """
        return f"the task {self.name} does not build on earlier jobs"

    def carried_over(self, context: Context[SettingsT, PublicT], earlier: Context[SettingsT, PublicT]) -> str:
        """What a job takes from the earlier one, in words for the admin, if there is anything to say."""
        return ""

    def state_bounds(self) -> Mapping[str, tuple[float, float]]:
        """The range of each tensor in the state, where it is not -1000 to 1000. Silos refuse the rest."""
        return {}

    # The personal track

    @abstractmethod
    def fit(
        self,
        table: TableT,
        context: Context[SettingsT, PublicT],
        state: State | None,
        previous: ModelT | None,
    ) -> Fit:
        """Train a personal model. `state` is the shared track's, or None for a silo on its own.

        It runs beside steps and other fits, on a thread of its own, so draw from no global generator.
        """

    @abstractmethod
    def load(self, folder: Path, card: ModelCard) -> ModelT:
        """Open what `Model.write` wrote."""

    def trial(self, table: TableT, joined: Joined) -> Trial | None:
        """Answers for held-out rows, from a model with the shared track and from one without.

        A silo measures its gain from joining on these. By default it measures none.
        """
        return None

    def endpoint(self) -> Endpoint[TableT, ModelT]:
        raise self._lacks("HTTP endpoint")

    # For `simulate`, `demo`, `audit` and `split`

    def concatenate(self, tables: Iterable[TableT]) -> TableT:
        """All silos' rows in one table, for the `pooled` baseline."""
        raise self._lacks("way to pool its tables")

    def baselines(self) -> Mapping[str, Baseline]:
        """Methods without privacy that add to, or replace, those in `fedkg.task.baselines`."""
        return {}

    def write_demo_data(self, folder: Path) -> dict[str, Any]:
        """Fill a data folder with seeded synthetic silos, and return the settings that go with them."""
        raise self._lacks("synthetic example; give --data DIR")

    def splittable(self, source: Any, options: ReadOptions) -> Splittable:
        raise self._lacks("way to split a table")

    def splittable_beside(self, source: Any, public: Any, options: ReadOptions) -> Splittable:
        """For a table that comes with its public table."""
        raise self._lacks("catalogue")

    def explain_scores(self, context: Context[SettingsT, PublicT]) -> Sequence[str]:
        """What `Fit.scores` measure and which way is better, in paragraphs for the report."""
        return ()

    def released_sections(self, context: Context[SettingsT, PublicT], state: State) -> list[Section]:
        """The report's sections that need only the shared track."""
        return []

    def silo_sections(
        self, context: Context[SettingsT, PublicT], silos: Mapping[str, tuple[TableT, ModelT]]
    ) -> list[Section]:
        """The report's sections that need each silo's table and model."""
        return []

    def sample_sections(self, table: TableT, model: ModelT) -> list[Section]:
        """A few answers, for the end of the demo."""
        return []

    def _lacks(self, what: str) -> InputError:
        return InputError(f"the task {self.name} has no {what}")


@dataclass(frozen=True)
class Experiment(Generic[SettingsT, PublicT, TableT]):
    """What a baseline is given: every silo's table at once."""

    task: Task[SettingsT, PublicT, TableT]
    context: Context[SettingsT, PublicT]
    tables: Mapping[str, TableT]
    train_shared: Callable[[], State]
    """Runs the job's plan over all the tables, with no clipping and no noise."""


Baseline = Callable[[Experiment], Mapping[str, "Fit"]]
"""Trains a model for each silo, without privacy. Only `simulate` runs one."""
