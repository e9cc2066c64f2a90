"""The `TabularTask` base class. Methods import their code late, so that commands start quickly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedkg.errors import InputError
from fedkg.task.base import Baseline, ColumnKind, Endpoint, Task
from fedkg.task.tabular.columns import DEFAULT_RANGE, Declaration, Number, Objective, Text, TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedkg.reports.section import Section
    from fedkg.tables.options import ReadOptions
    from fedkg.task.card import ModelCard
    from fedkg.task.context import Context
    from fedkg.task.earlier import Earlier
    from fedkg.task.model import Fit
    from fedkg.task.split import Splittable
    from fedkg.task.stage import Stage, State
    from fedkg.task.tabular.common.shared_model import SharedModel
    from fedkg.task.tabular.data.table import RowTable
    from fedkg.task.tabular.personal.model import TabularModel
    from fedkg.task.trial import Joined, Trial
    from fedkg.task.units import NamedColumns, Units, UnitSpans

# The histograms' part of the job's mu². Tuned.
_HISTOGRAM_SHARE = 0.1


class TabularTask(Task[Any, None, "RowTable", "TabularModel"]):
    """Predicts the column `target` from the columns `shared` with your `model` and `loss`.

    Each silo's personal model then corrects that prediction, using all of the silo's own columns.
    """

    curve_titles: Mapping[str, str] = {"model loss": "shared model's loss"}
    slow_imports = ("lightgbm",)
    unit = "one unit_id with all its rows (or one row, in a table without that column)"
    settings_class = TrainingSettings
    column_kinds: Mapping[str, ColumnKind | None] = {"unit_id": None}

    target: str = "label"
    objective: Objective = "binary"
    classes: Sequence[str] = ()
    """Needed for `multiclass`. For `binary`, the negative class and the positive one; by default 0 and 1."""
    target_range: tuple[float, float] = DEFAULT_RANGE
    """For `regression`."""
    shared: Mapping[str, Number | Text] = {}

    # What a subclass writes

    def model(self, inputs: int) -> nn.Module:
        """A new module from [rows, inputs] to [rows, 1], or to [rows, classes] for `multiclass`.

        It gives logits, or a standardised regression target. Frozen parameters are neither trained nor sent.
        By default it is linear. A task with no model, loss or features gets the additive model of `tabular`.
        """
        from torch import nn

        return nn.Linear(inputs, len(self.classes) if self.objective == "multiclass" else 1)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """One value a row. By default the cross-entropy, or half the squared error.

        `target` is [rows]: 0.0 or 1.0, the index of a class, or the standardised number.
        """
        from torch.nn import functional

        if self.objective == "multiclass":
            return functional.cross_entropy(output, target, reduction="none")
        if self.objective == "binary":
            return functional.binary_cross_entropy_with_logits(output.flatten(), target, reduction="none")
        return (output.flatten() - target).square() / 2

    def features(self, column: str, texts: Sequence[str]) -> Any:
        """A [texts, n] array or tensor, for a column that is declared as `Text(features=n)`.

        A blank is "". In the shared track one call gets one unit's rows. It must keep nothing from them.
        """
        raise self._lacks(f"method `features`, which its column {column!r} needs")

    # The declaration

    def declaration(self, settings: Any) -> Declaration:
        shared = [
            {"name": name, "kind": "number" if isinstance(column, Number) else "text", **asdict(column)}
            for name, column in self.shared.items()
        ]
        own = {name: getattr(self, name) for name in Declaration.model_fields}
        return Declaration.parse(own | {"shared": shared}, f"the task {self.name}")

    def known_declaration(self, options: ReadOptions) -> Declaration | None:
        """What a table is checked against before there is a job."""
        return self.declaration(None)

    def shared_model(self, declaration: Declaration) -> SharedModel:
        own = type(self)
        if own.model is TabularTask.model and own.loss is TabularTask.loss and not declaration.featured:
            from fedkg.task.tabular.shared.additive import Additive

            return Additive(declaration)
        from fedkg.task.tabular.shared.network import Network

        return Network(self.name, declaration)

    # Data

    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> RowTable:
        from fedkg.task.tabular.data.declared import check
        from fedkg.task.tabular.data.reading import read_table

        table = read_table(source, options, strict=strict)
        if strict and (declaration := self.known_declaration(table.options)):
            check([table], declaration)
        return table

    def units(self, table: RowTable, context: Context) -> Units:
        from fedkg.task.tabular.data.declared import units

        return units(table, self.declaration(context.settings))

    def required_columns(self, settings: Any) -> Sequence[str]:
        return [self.declaration(settings).target]

    def without(self, table: RowTable, forgotten: Callable[[str], bool]) -> RowTable:
        return table.without(forgotten)

    def unit_spans(self, table: RowTable) -> UnitSpans:
        return table.unit_spans()

    def named_columns(self, table: RowTable) -> NamedColumns:
        return table.named_columns()

    def describe(self, table: RowTable, public: None = None) -> dict[str, Any]:
        return table.describe()

    # The shared track

    def stages(self, settings: Any) -> Sequence[Stage]:
        from fedkg.task.tabular.shared.histograms import Histograms

        declaration = self.declaration(settings)
        return [
            Histograms(
                name="histograms", rounds=1, steps=2, weight=_HISTOGRAM_SHARE, declaration=declaration
            ),
            self.shared_model(declaration).stage(settings, 1 - _HISTOGRAM_SHARE),
        ]

    def initial_state(self, context: Context, earlier: Earlier | None) -> State:
        from fedkg.task.tabular.shared.histograms import continued_scales, first_scales

        declaration = self.declaration(context.settings)
        if not declaration.shared:
            raise InputError(f"a {self.name} job needs at least one column in `shared`")
        scales = continued_scales(earlier.state) if earlier else first_scales(declaration)
        weights = self.shared_model(declaration).first_weights(
            context.seed, earlier.state if earlier else None
        )
        return {**scales, **weights}

    def cannot_continue(self, settings: Any, earlier: Any) -> str | None:
        same = self.declaration(settings).model_dump() == self.declaration(earlier).model_dump()
        return None if same else "it has another target or other shared columns"

    def state_bounds(self) -> Mapping[str, tuple[float, float]]:
        from fedkg.task.tabular.common.scales import STATE_BOUNDS

        return STATE_BOUNDS

    # The personal track

    def fit(
        self, table: RowTable, context: Context, state: State | None, previous: TabularModel | None
    ) -> Fit:
        from fedkg.task.tabular.personal.fitting import fit

        return fit(self, self.declaration(context.settings), table, context.seed, state, previous)

    def load(self, folder: Path, card: ModelCard) -> TabularModel:
        from fedkg.task.tabular.personal.model import TabularModel

        return TabularModel.read(folder, self)

    def trial(self, table: RowTable, joined: Joined) -> Trial:
        from fedkg.task.tabular.trial import trial

        return trial(table, joined)

    def endpoint(self) -> Endpoint[RowTable, TabularModel]:
        from fedkg.task.tabular.serving import Request, Response, answer, example

        return Endpoint(
            route="/predict",
            request=Request,
            response=Response,
            answer=answer,
            reads_table=lambda _: False,
            summary="A prediction for each row.",
            example=example,
        )

    # For `simulate`, `demo`, `audit` and `split`

    def concatenate(self, tables: Iterable[RowTable]) -> RowTable:
        from fedkg.task.tabular.data.table import concatenate

        return concatenate(list(tables))

    def baselines(self) -> Mapping[str, Baseline]:
        from fedkg.task.tabular.baselines import fedavg

        return {"fedavg": lambda each: fedavg(self, self.declaration(each.context.settings), each)}

    def write_demo_data(self, folder: Path) -> dict[str, Any]:
        from fedkg.task.tabular.demo_data import write_demo_data

        write_demo_data(folder, self.declaration(None))
        return {}

    def splittable(self, source: Any, options: ReadOptions) -> Splittable:
        from fedkg.task.tabular.data.split import splittable

        return splittable(self.read(source, options), (self.known_declaration(options) or self).target)

    def explain_scores(self, context: Context) -> Sequence[str]:
        from fedkg.task.tabular.report import explain_scores

        return explain_scores(self.declaration(context.settings))

    def released_sections(self, context: Context, state: State) -> list[Section]:
        from fedkg.task.tabular.common.additive import WEIGHTS
        from fedkg.task.tabular.report import additive_section

        return [additive_section(self.declaration(context.settings), state)] if WEIGHTS in state else []

    def silo_sections(
        self, context: Context, silos: Mapping[str, tuple[RowTable, TabularModel]]
    ) -> list[Section]:
        from fedkg.task.tabular.report import calibration_section, effects_section

        return [effects_section(silos), calibration_section(silos)]

    def sample_sections(self, table: RowTable, model: TabularModel) -> list[Section]:
        from fedkg.task.tabular.report import sample_section

        return [sample_section(table, model)]
