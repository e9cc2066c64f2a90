"""A sales model's files. Format 1 is a model whose only member is the student."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.numpy
from pydantic import Field, model_validator

from fedkg.service.settings import Settings
from fedkg.tables.options import Kind
from fedkg.tasks.sales.common.calendar import Array
from fedkg.tasks.sales.common.series import Column, FeatureSchema
from fedkg.tasks.sales.common.teacher import Teacher, add_prefix, strip_prefix
from fedkg.tasks.sales.data.options import Missing
from fedkg.tasks.sales.personal.blend import Blend
from fedkg.tasks.sales.personal.calibration import Calibration
from fedkg.tasks.sales.personal.categories import CategoryProfiles
from fedkg.tasks.sales.personal.features import Features
from fedkg.tasks.sales.personal.forecaster import Forecaster
from fedkg.tasks.sales.personal.forest import Forest
from fedkg.tasks.sales.personal.peers import Peers
from fedkg.tasks.sales.personal.trees import Trees
from fedkg.tasks.sales.personal.uncertainty import Uncertainty

_METADATA_FILE, _WEIGHTS_FILE = "sales.json", "sales.safetensors"
_FINAL, _TRIAL = "student", "trial"
_CATEGORY_ARRAYS = ("rows", "shapes", "effects")


class _Peers(Settings):
    column: str | None
    labels: tuple[str, ...]
    start: int


class _Trees(Settings):
    mix: tuple[float, ...]
    spare: bool


class _Metadata(Settings):
    format: Literal[1, 2] = 2
    layout: FeatureSchema
    spare: tuple[Column, ...] = ()
    teacher: FeatureSchema | None
    category: str | None = None
    peers: _Peers | None = None
    choices: Calibration
    blend: Blend = Field(default_factory=Blend)
    trees: dict[str, _Trees] = Field(default_factory=dict)
    uncertainty: Uncertainty
    kinds: dict[str, Kind]
    usual_sales: tuple[float, float, float]
    trial_cutoff: int | None = None
    cutoff: int | None = None
    missing: Missing | None = "unknown"
    """Release 0.1.0 had no such choice."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, values: Any) -> Any:
        """It had one factor on the interval's widths, in place of the errors' quantiles."""
        if not isinstance(values, dict) or values.get("format") != 1:
            return values
        choices = dict(values.get("choices", {}))
        return values | {"uncertainty": Uncertainty.normal(choices.pop("stretch", 1)), "choices": choices}


def write(folder: Path, final: Forecaster, trial: Forecaster, **fields: Any) -> None:
    """`fields` are the model's other fields, as `read` gives them."""
    features, tensors, trees = final.features, dict[str, Array](), {}
    teacher, categories, peers = features.teacher, features.categories, features.peers
    for name, forecaster in {_FINAL: final, _TRIAL: trial}.items():
        tensors |= add_prefix(name, forecaster.weights)
        if forecaster.trees:
            tensors |= add_prefix(f"trees.{name}", asdict(forecaster.trees.forest))
            trees[name] = _Trees(mix=forecaster.trees.mix, spare=forecaster.trees.spare)
    tensors |= teacher.to_state() if teacher else {}
    tensors |= {f"categories.{name}": getattr(categories, name) for name in _CATEGORY_ARRAYS if categories}
    tensors |= {"peers.index": peers.index} if peers else {}
    metadata = _Metadata(
        layout=features.schema,
        spare=features.spare,
        teacher=teacher.schema if teacher else None,
        category=categories.column if categories else None,
        peers=_Peers(column=peers.column, labels=peers.labels, start=peers.start) if peers else None,
        choices=final.calibration,
        blend=final.blend,
        trees=trees,
        uncertainty=final.uncertainty,
        usual_sales=fields.pop("typical_sales"),
        **fields,
    )
    (folder / _METADATA_FILE).write_text(metadata.model_dump_json(indent=1), encoding="utf-8")
    weights = safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()})
    (folder / _WEIGHTS_FILE).write_bytes(weights)


def read(folder: Path) -> dict[str, Any]:
    """The fields of a `SalesModel`."""
    stored = _Metadata.parse((folder / _METADATA_FILE).read_bytes(), folder / _METADATA_FILE)
    tensors = safetensors.numpy.load((folder / _WEIGHTS_FILE).read_bytes())
    features = Features(stored.layout, stored.spare)
    if stored.teacher:
        features = replace(features, teacher=Teacher.from_state(stored.teacher, tensors))
    if stored.category:
        features = replace(
            features, categories=CategoryProfiles(stored.category, **strip_prefix("categories", tensors))
        )
    if stored.peers:
        features = replace(features, peers=Peers(**dict(stored.peers), index=tensors["peers.index"]))

    def forecaster(name: str) -> Forecaster:
        own = stored.trees.get(name)
        trees = Trees(Forest(**strip_prefix(f"trees.{name}", tensors)), own.mix, own.spare) if own else None
        return Forecaster(
            features, strip_prefix(name, tensors), stored.choices, trees, stored.blend, stored.uncertainty
        )

    fields = {name: getattr(stored, name) for name in ("kinds", "trial_cutoff", "cutoff", "missing")}
    return fields | {
        "forecaster": forecaster(_FINAL),
        "trial": forecaster(_TRIAL),
        "typical_sales": stored.usual_sales,
    }
