"""Private statistics. Methods import their code late, so that commands start quickly."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedkg.errors import InputError
from fedkg.task.base import Baseline, ColumnKind, Endpoint, Task
from fedkg.task.options import Option
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task
from fedkg.tasks.statistics.config import StatisticsSettings

if TYPE_CHECKING:
    from fedkg.reports.section import Section
    from fedkg.tables.options import ReadOptions
    from fedkg.task.card import ModelCard
    from fedkg.task.context import Context
    from fedkg.task.model import Fit
    from fedkg.task.split import Splittable
    from fedkg.task.stage import Stage, State
    from fedkg.task.units import Units, UnitSpans
    from fedkg.tasks.statistics.common.estimates import Estimates
    from fedkg.tasks.statistics.data.view import View
    from fedkg.tasks.statistics.personal.model import StatisticsModel

log = logging.getLogger(__name__)


class Statistics(QueryTask[StatisticsSettings, "View", "StatisticsModel"]):
    title = "Statistics across silos"
    unit = "one user or series, whichever the data set holds, with all its rows in that silo"
    settings_class = StatisticsSettings
    reads_any_table = True
    read_options = (Option("read_as", "read the table as this task does, such as poi. Default: tabular."),)

    def registered_reader(self, options: Mapping[str, Any]) -> Task:
        reader = get_task(options.get("read_as") or "tabular")
        if not reader.has_named_columns:
            raise InputError(f"--read-as {reader.name}: that task has no columns that statistics can read")
        return reader

    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> View:
        reader = self.registered_reader(options.model_dump() if options else {})
        name = str(source) if isinstance(source, str | PathLike) else "the data frame"
        view = self.borrow(reader, reader.read(source, options, strict=strict))
        return replace(view, strict_source=name if strict else None)

    def borrow(self, owner: Task, table: Any) -> View:
        from fedkg.tasks.statistics.data.view import View

        return table if owner is self else View(owner, table, table.options)

    def unfit_for_jobs(self, table: View) -> str | None:
        return table.owner.unfit_for_jobs(table.table)

    def wanted_columns(self, settings: StatisticsSettings) -> Sequence[tuple[str, ColumnKind]]:
        return settings.columns

    def units(self, table: View, context: Context) -> Units:
        return table.grouped(context.settings).units()

    def without(self, table: View, forgotten: Callable[[str], bool]) -> View:
        return replace(table, table=table.owner.without(table.table, forgotten))

    def unit_spans(self, table: View) -> UnitSpans:
        return table.owner.unit_spans(table.table)

    def within(self, table: View, start: float, end: float) -> View:
        return replace(table, table=table.owner.within(table.table, start, end))

    def describe(self, table: View, public: None = None) -> dict[str, Any]:
        return table.owner.describe(table.table)

    def splittable(self, source: Any, options: ReadOptions) -> Splittable:
        return self.registered_reader(options.model_dump()).splittable(source, options)

    def suggest_settings(self, tables: Iterable[View], given: Mapping[str, Any]) -> dict[str, Any]:
        settings = StatisticsSettings.parse(given, f"{self.name} settings")
        for table in tables:
            if table.strict_source and (faults := "; ".join(table.faults(settings))):
                raise InputError(f"{table.strict_source}: {faults}")
        return settings.model_dump(mode="json", exclude_none=True)

    def stages(self, settings: StatisticsSettings) -> Sequence[Stage]:
        from fedkg.tasks.statistics.shared.stages import stages

        return stages()

    def initial_state(self, context: Context, earlier: Any) -> State:
        from fedkg.tasks.statistics.shared.stages import initial_state

        return initial_state(context.settings)

    def state_bounds(self) -> Mapping[str, tuple[float, float]]:
        from fedkg.tasks.statistics.shared.stages import STATE_BOUNDS

        return STATE_BOUNDS

    def expected_errors(self, context: Context, deviations: Mapping[str, float]) -> list[str]:
        from fedkg.tasks.statistics.wording import expected_errors

        return expected_errors(context.settings, *deviations.values())

    def answer(self, context: Context, state: State) -> Estimates:
        from fedkg.tasks.statistics.common.estimates import Estimates

        return Estimates.released(context.settings, state)

    def own_answer(self, model: StatisticsModel) -> Estimates:
        return model.estimates

    def fit(
        self, table: View, context: Context, state: State | None, previous: StatisticsModel | None
    ) -> Fit:
        from fedkg.tasks.statistics.personal.figures import exact_estimates, fit

        for fault in table.faults(context.settings):
            log.warning("rows are left out: %s", fault)
        own = table.grouped(context.settings)
        return fit(own, self.answer(context, state) if state else exact_estimates(context.settings, [own]))

    def load(self, folder: Path, card: ModelCard) -> StatisticsModel:
        from fedkg.tasks.statistics.personal.model import StatisticsModel

        return StatisticsModel.read(folder)

    def endpoint(self) -> Endpoint[View, StatisticsModel]:
        from fedkg.tasks.statistics.serving import Request, Response, answer

        return Endpoint(
            route="/statistics",
            request=Request,
            response=Response,
            answer=answer,
            reads_table=lambda _: False,
            summary="The consortium's estimates, with this silo's own exact figures beside them.",
        )

    def baselines(self) -> Mapping[str, Baseline]:
        from fedkg.tasks.statistics.personal.figures import pooled

        return {"pooled": pooled}

    def write_demo_data(self, folder: Path) -> dict[str, Any]:
        from fedkg.tasks.statistics.demo_data import write_demo_data

        return write_demo_data(folder)

    def explain_scores(self, context: Context) -> Sequence[str]:
        return [
            "For each query, the share of users whom its bound did not scale down. Higher is better: at 1, "
            "the bound takes nothing from the silo's figures."
        ]

    def released_sections(self, context: Context, state: State) -> list[Section]:
        from fedkg.tasks.statistics.report import released_sections

        return released_sections(self.answer(context, state))

    def silo_sections(
        self, context: Context, silos: Mapping[str, tuple[View, StatisticsModel]]
    ) -> list[Section]:
        from fedkg.tasks.statistics.report import silo_sections

        return silo_sections({name: model.estimates for name, (_, model) in silos.items()})

    def sample_sections(self, table: View, model: StatisticsModel) -> list[Section]:
        from fedkg.tasks.statistics.report import own_section

        return [
            own_section({"the first silo": min(model.estimates.figures, key=lambda f: f.interval.low.size)})
        ]
