"""The `tabular` task: a `TabularTask` whose target and shared columns are settings of the job."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from fedkg.task.options import Option
from fedkg.task.tabular.base import TabularTask
from fedkg.task.tabular.columns import Declaration, TrainingSettings

if TYPE_CHECKING:
    from fedkg.tables.options import ReadOptions
    from fedkg.task.tabular.data.table import RowTable

_DEMO = {
    "target": "left",
    "shared": [
        {"name": "tenure", "kind": "number", "low": 0, "high": 120},
        {"name": "monthly_fee", "kind": "number", "low": 0, "high": 200},
        {"name": "support_calls", "kind": "number", "low": 0, "high": 100},
        {"name": "plan", "kind": "text", "values": ["basic", "family", "pro"]},
        {"name": "district", "kind": "text", "buckets": 32},
    ],
}


class TabularSettings(Declaration, TrainingSettings):
    @model_validator(mode="after")
    def _check_no_features(self) -> Self:
        if self.featured:
            raise ValueError(f"column {self.featured[0].name!r}: `features` needs a task of your own")
        return self


class TabularPrediction(TabularTask):
    title = "Tabular prediction"
    settings_class = TabularSettings
    reads_any_table = True
    read_options = (Option("job_settings", "check the table against a job's settings, in TOML.", Path),)

    def declaration(self, settings: TabularSettings) -> Declaration:
        return Declaration.model_construct(**{n: getattr(settings, n) for n in Declaration.model_fields})

    def known_declaration(self, options: ReadOptions) -> Declaration | None:
        file = getattr(options, "job_settings", None)
        return self.declaration(TabularSettings.from_file(Path(file))) if file else None

    def read(self, source: Any, options: ReadOptions | None = None, *, strict: bool = True) -> RowTable:
        if options and (file := getattr(options, "job_settings", None)):
            # A silo stores its options, and `silo doctor` reads the file again from another folder.
            options = options.model_copy(update={"job_settings": str(Path(file).absolute())})
        return super().read(source, options, strict=strict)

    def suggest_settings(self, tables: Iterable[RowTable], given: Mapping[str, Any]) -> dict[str, Any]:
        """Without `shared`, every column that all silos have is shared. Ranges and values are not guessed."""
        from fedkg.task.tabular.data.declared import check

        silos = list(tables)
        target = silos[0].find(str(given.get("target", self.target)))
        common = [name for name in silos[0].columns if name != target and all(t.find(name) for t in silos)]
        numeric = {n for n in common if all(t.kinds[t.find(n) or ""] == "number" for t in silos)}
        shared = [{"name": name, "kind": "number" if name in numeric else "text"} for name in common]
        settings = {"shared": shared, **given}
        if all(table.strict for table in silos):
            check(silos, TabularSettings.parse(settings, f"{self.name} settings"))
        return settings

    def write_demo_data(self, folder: Path) -> dict[str, Any]:
        from fedkg.task.tabular.demo_data import write_demo_data

        write_demo_data(folder, Declaration.parse(_DEMO))
        return dict(_DEMO)
