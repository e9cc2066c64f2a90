"""Next-place recommendation (FedKG). Methods import their code late, so that commands start quickly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedkg.task.base import Baseline, ColumnKind, Endpoint, Task
from fedkg.task.options import Option
from fedkg.tasks.poi.config import PlaceSettings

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
    from fedkg.tasks.poi.common.catalog import Catalog
    from fedkg.tasks.poi.data.check_ins import CheckIns
    from fedkg.tasks.poi.personal.model import PlaceModel

_SASREC_METHODS = ("fedavg", "published")


class NextPlace(Task[PlaceSettings, "Catalog", "CheckIns", "PlaceModel"]):
    title = "Next-place recommendation"
    curve_titles: Mapping[str, str] = {"gkd loss": "distillation loss on synthetic users"}
    version = 2
    unit = "one user with all their check-ins in that silo"
    settings_class = PlaceSettings
    slow_imports = ("opacus",)
    public_file = "catalog.csv"
    default_split = "region"
    read_options = (Option("preset", "a well-known file with no header.", choices=("foursquare", "snap")),)
    column_kinds: Mapping[str, ColumnKind | None] = {
        "user_id": None,
        "poi_id": "text",
        "timestamp": "time",
        "latitude": "number",
        "longitude": "number",
        "category": "text",
        "tz_offset_min": None,
    }

    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> CheckIns:
        from fedkg.tasks.poi.data.tables import read

        return read(source, options, strict=strict)

    def units(self, table: CheckIns, context: Context[PlaceSettings, Catalog]) -> Units:
        from fedkg.tasks.poi.data.tables import units

        return units(table, context)

    def without(self, table: CheckIns, forgotten: Callable[[str], bool]) -> CheckIns:
        from fedkg.tasks.poi.data.tables import without

        return without(table, forgotten)

    def unit_identity(self, columns: Mapping[str, str]) -> tuple[str | None, str | None]:
        return "user", columns.get("user_id")

    def unit_spans(self, table: CheckIns) -> UnitSpans:
        from fedkg.tasks.poi.data.tables import unit_spans

        return unit_spans(table)

    def within(self, table: CheckIns, start: float, end: float) -> CheckIns:
        from fedkg.tasks.poi.data.tables import within

        return within(table, start, end)

    def named_columns(self, table: CheckIns) -> NamedColumns:
        from fedkg.tasks.poi.data.tables import named_columns

        return named_columns(table)

    def describe(self, table: CheckIns, public: Catalog | None = None) -> dict[str, Any]:
        from fedkg.tasks.poi.data.tables import describe

        return describe(table, public)

    def pack_public(self, source: Any, options: ReadOptions | None = None) -> bytes:
        from fedkg.tasks.poi.data.tables import pack_public

        return pack_public(source, options)

    def beside_public(self, public: Any, options: ReadOptions) -> ReadOptions:
        from fedkg.tasks.poi.data.reading import beside_catalog

        return beside_catalog(public, options)

    def open_public(self, packed: bytes) -> Catalog:
        from fedkg.tasks.poi.common.catalog import Catalog

        return Catalog.unpack(packed)

    def stages(self, settings: PlaceSettings) -> Sequence[Stage]:
        from fedkg.tasks.poi.shared.stages import stages

        return stages(settings)

    def earlier_stages(self, settings: PlaceSettings, version: int) -> Sequence[Stage] | None:
        from fedkg.tasks.poi.shared.stages import stages_of_version_1

        return stages_of_version_1(settings) if version == 1 else None

    def initial_state(self, context: Context[PlaceSettings, Catalog], earlier: Earlier | None) -> State:
        from fedkg.tasks.poi.shared.stages import initial_state

        return initial_state(context, earlier)

    def cannot_continue(self, settings: PlaceSettings, earlier: PlaceSettings) -> str | None:
        return None

    def carried_over(
        self, context: Context[PlaceSettings, Catalog], earlier: Context[PlaceSettings, Catalog]
    ) -> str:
        known = int((earlier.public.find(context.public.ids) >= 0).sum())
        return f"{known:,} of the catalogue's {len(context.public):,} places carry over"

    def state_bounds(self) -> Mapping[str, tuple[float, float]]:
        from fedkg.tasks.poi.shared.stages import STATE_BOUNDS

        return STATE_BOUNDS

    def fit(
        self,
        table: CheckIns,
        context: Context[PlaceSettings, Catalog],
        state: State | None,
        previous: PlaceModel | None,
    ) -> Fit:
        from fedkg.tasks.poi.personal.fitting import fit

        return fit(table, context, state, previous)

    def load(self, folder: Path, card: ModelCard) -> PlaceModel:
        from fedkg.tasks.poi.personal.model import PlaceModel
        from fedkg.tasks.poi.personal.ranker import PersonalRanker

        if card.method not in _SASREC_METHODS:
            return PlaceModel.load(folder, PersonalRanker.load(folder))
        from fedkg.tasks.poi.baselines.ranker import SasRecRanker

        return PlaceModel.load(folder, SasRecRanker.load(folder))

    def trial(self, table: CheckIns, joined: Joined) -> Trial:
        from fedkg.tasks.poi.report.trial import trial

        return trial(table, joined)

    def endpoint(self) -> Endpoint[CheckIns, PlaceModel]:
        from fedkg.tasks.poi.serving import Request, Response, answer, answer_many, example, reads_table

        return Endpoint(
            route="/recommend",
            request=Request,
            response=Response,
            answer=answer,
            answer_many=answer_many,
            reads_table=reads_table,
            summary="The places that one user is most likely to visit next.",
            example=example,
        )

    def concatenate(self, tables: Iterable[CheckIns]) -> CheckIns:
        from fedkg.tasks.poi.data.check_ins import CheckIns

        return CheckIns.concatenate(tables)

    def baselines(self) -> Mapping[str, Baseline]:
        from fedkg.tasks.poi.baselines.fitting import train

        return {method: partial(train, method) for method in _SASREC_METHODS}

    def write_demo_data(self, folder: Path) -> dict[str, Any]:
        from fedkg.tasks.poi.demo_data import write_demo_data

        return write_demo_data(folder)

    def splittable(self, source: Any, options: ReadOptions) -> Splittable:
        from fedkg.tasks.poi.data.split import splittable

        return splittable(source, options)

    def splittable_beside(self, source: Any, public: Any, options: ReadOptions) -> Splittable:
        from fedkg.tasks.poi.data.split import splittable

        return splittable(source, options, public)

    def explain_scores(self, context: Context) -> Sequence[str]:
        from fedkg.tasks.poi.report.sections import SCORES

        return SCORES

    def released_sections(self, context: Context[PlaceSettings, Catalog], state: State) -> list[Section]:
        from fedkg.tasks.poi.report.sections import released_sections

        return released_sections(context, state)

    def silo_sections(
        self, context: Context[PlaceSettings, Catalog], silos: Mapping[str, tuple[CheckIns, PlaceModel]]
    ) -> list[Section]:
        from fedkg.tasks.poi.report.sections import silo_sections

        return silo_sections(context, silos)

    def sample_sections(self, table: CheckIns, model: PlaceModel) -> list[Section]:
        from fedkg.tasks.poi.report.sections import sample

        return [sample(table, model)]
