"""Sales forecasting (KDPFL). Methods import their code late, so that commands start quickly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from fedkg.tables.names import key
from fedkg.task.base import Baseline, ColumnKind, Endpoint, Task
from fedkg.task.options import Option
from fedkg.tasks.sales.config import (
    CATEGORY_PRECISION,
    CATEGORY_SUMS,
    CATEGORY_UNITS,
    MIN_STD_FACTOR,
    PRIOR_STD_FACTOR,
    Frequency,
    SalesSettings,
)

if TYPE_CHECKING:
    from fedkg.reports.section import Section
    from fedkg.tables.options import ReadOptions
    from fedkg.task.card import ModelCard
    from fedkg.task.context import Context
    from fedkg.task.earlier import Earlier
    from fedkg.task.model import Fit
    from fedkg.task.split import Splittable
    from fedkg.task.stage import Stage, State
    from fedkg.task.trial import Joined, Trial
    from fedkg.task.units import NamedColumns, Units, UnitSpans
    from fedkg.tasks.sales.data.table import SalesTable
    from fedkg.tasks.sales.personal.model import SalesModel


class SalesForecast(Task[SalesSettings, None, "SalesTable", "SalesModel"]):
    title = "Sales forecasts"
    curve_titles: Mapping[str, str] = {"teacher loss": "shared model's loss"}
    unit = "one series (or the coarser unit that the silo names) with all its rows"
    settings_class = SalesSettings
    slow_imports = ("opacus", "lightgbm")
    read_options = (
        Option("frequency", "the period of the sales. Finer rows are summed.", choices=get_args(Frequency)),
        Option("sum_from", "the period of the rows that --frequency sums.", choices=get_args(Frequency)[:3]),
        Option("orders", "the rows are order lines, to be summed by day or by --frequency.", bool),
        Option("missing", "what a period with no row means.", choices=("zero", "unknown")),
        Option("wide", "a sheet has a column for each of these.", choices=("periods", "series")),
        Option("series", "the name of the only series, where no column gives one."),
        Option("start_date", "the first day of period number 1, as in 2025-01-06."),
        Option("totals", "whether a series named like Total is read.", choices=("skip", "keep")),
        Option("join", "a table of further columns, such as prices. May be repeated.", Path, repeated=True),
        Option("preset", "the M5 competition's wide form.", choices=("m5",)),
        Option("calendar", "the calendar file, with --preset m5.", Path),
    )
    setting_options = (
        Option("horizon", "how many periods ahead to forecast.", int),
        Option("known_ahead", "columns known in advance.", list),
        Option("category", "the shared text column by which seasons and effects are released."),
        Option("holidays", "countries or regions whose public holidays to use, as in DE-BY.", list),
    )
    column_kinds: Mapping[str, ColumnKind | None] = {
        "series_id": "text",
        "date": "time",
        "sales": "number",
        "unit": None,
    }

    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> SalesTable:
        from fedkg.tasks.sales.data.tables import read

        return read(source, options, strict=strict)

    def unfit_for_jobs(self, table: SalesTable) -> str | None:
        return table.stats.unfit_for_jobs

    def check_simulated(self, tables: Sequence[SalesTable], settings: Mapping[str, Any]) -> None:
        from fedkg.tasks.sales.data.tables import require_known_ahead

        require_known_ahead(tables, settings)

    def units(self, table: SalesTable, context: Context) -> Units:
        from fedkg.tasks.sales.data.tables import units

        return units(table, context)

    def without(self, table: SalesTable, forgotten: Callable[[str], bool]) -> SalesTable:
        from fedkg.tasks.sales.data.tables import without

        return without(table, forgotten)

    def unit_identity(self, columns: Mapping[str, str]) -> tuple[str | None, str | None]:
        # A coarser unit could be a store, a supplier or a customer.
        return (None, columns["unit"]) if "unit" in columns else ("series", columns.get("series_id"))

    def unit_spans(self, table: SalesTable) -> UnitSpans:
        from fedkg.tasks.sales.data.tables import unit_spans

        return unit_spans(table)

    def within(self, table: SalesTable, start: float, end: float) -> SalesTable:
        from fedkg.tasks.sales.data.tables import within

        return within(table, start, end)

    def named_columns(self, table: SalesTable) -> NamedColumns:
        from fedkg.tasks.sales.data.tables import named_columns

        return named_columns(table)

    def describe(self, table: SalesTable, public: None = None) -> dict[str, Any]:
        from fedkg.tasks.sales.data.tables import describe

        return describe(table)

    def suggest_settings(self, tables: Iterable[SalesTable], given: Mapping[str, Any]) -> dict[str, Any]:
        from fedkg.tasks.sales.data.tables import suggest_settings

        return suggest_settings(tables, given)

    def stages(self, settings: SalesSettings) -> Sequence[Stage]:
        from fedkg.tasks.sales.shared.stages import stages

        return stages(settings)

    def initial_state(self, context: Context, earlier: Earlier | None) -> State:
        from fedkg.tasks.sales.shared.stages import initial_state

        return initial_state(context, earlier)

    def cannot_continue(self, settings: SalesSettings, earlier: SalesSettings) -> str | None:
        def inputs(of: SalesSettings) -> object:
            return of.frequency, [
                (key(c.name), c.kind, c.width, of.is_known_ahead(c.name)) for c in of.shared
            ]

        return (
            None
            if inputs(settings) == inputs(earlier)
            else "it has another frequency or other shared columns"
        )

    def state_bounds(self) -> Mapping[str, tuple[float, float]]:
        return {
            PRIOR_STD_FACTOR: (MIN_STD_FACTOR, 1.0),
            CATEGORY_SUMS: (-1e9, 1e9),
            CATEGORY_PRECISION: (0.0, 1e9),
            CATEGORY_UNITS: (0.0, 1e9),
        }

    def fit(
        self, table: SalesTable, context: Context, state: State | None, previous: SalesModel | None
    ) -> Fit:
        from fedkg.tasks.sales.personal.fitting import fit

        return fit(table, context, state, previous)

    def load(self, folder: Path, card: ModelCard) -> SalesModel:
        from fedkg.tasks.sales.personal.model import SalesModel

        return SalesModel.read(folder)

    def trial(self, table: SalesTable, joined: Joined) -> Trial:
        from fedkg.tasks.sales.trial import trial

        return trial(table, joined)

    def endpoint(self) -> Endpoint[SalesTable, SalesModel]:
        from fedkg.tasks.sales.serving import Request, Response, answer, example, read_history, reads_table

        return Endpoint(
            route="/forecast",
            request=Request,
            response=Response,
            answer=answer,
            reads_table=reads_table,
            read_history=read_history,
            summary="The coming sales of one series.",
            example=example,
        )

    def baselines(self) -> Mapping[str, Baseline]:
        from fedkg.tasks.sales.baselines import fedavg, pooled

        return {"pooled": pooled, "fedavg": fedavg}

    def write_demo_data(self, folder: Path) -> dict[str, Any]:
        from fedkg.tasks.sales.demo_data import write_demo_data

        return write_demo_data(folder)

    def splittable(self, source: Any, options: ReadOptions) -> Splittable:
        from fedkg.tasks.sales.data.split import splittable

        return splittable(source, options)

    def explain_scores(self, context: Context) -> Sequence[str]:
        from fedkg.tasks.sales.report import explain_scores

        return explain_scores(context)

    def released_sections(self, context: Context, state: State) -> list[Section]:
        from fedkg.tasks.sales.report import released_sections

        return released_sections(context, state)

    def silo_sections(
        self, context: Context, silos: Mapping[str, tuple[SalesTable, SalesModel]]
    ) -> list[Section]:
        from fedkg.tasks.sales.report import silo_sections

        return silo_sections(context, silos)

    def sample_sections(self, table: SalesTable, model: SalesModel) -> list[Section]:
        from fedkg.tasks.sales.report import sample_section

        return [sample_section(table, model)]
