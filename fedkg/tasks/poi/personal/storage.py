"""The files of a next-place model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import safetensors.numpy
from pydantic import PositiveInt
from safetensors import SafetensorError

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.history import Array
from fedkg.tasks.poi.common.place_profiles import CONTEXT, Profiles
from fedkg.tasks.poi.common.statistics import PlaceCounts
from fedkg.tasks.poi.personal.collaborative_features import Visits
from fedkg.tasks.poi.personal.evaluation import Validation
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.own_places import OwnPlaces

if TYPE_CHECKING:
    from torch import Tensor

_CATALOG = "catalog.bin"
_TEXTS = "places.json"
_ARRAYS = "places.safetensors"
GENERATOR = "generator.safetensors"
# The stored names of the fields of `Visits`, in order.
_VISITS = ("user", "place", "manner", "first_hour", "context", "mover", "origin", "destination", "promptness")
_PROFILES = tuple(f"profile_{each.name}" for each in fields(Profiles))


class _Texts(Settings):
    format: Literal[1, 2] = 2
    place_ids: list[str]
    further_categories: list[str]
    users: list[str]
    validation: Validation
    max_visitors: PositiveInt = 32
    """Format 1 does not state it."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except (SafetensorError, KeyError, RuntimeError, ValueError):
        raise InputError(f"{path} is damaged, or comes from another version of fedkg") from None


class Tensors(Mapping[str, "Tensor"]):
    """Arrays that become tensors when they are read, so that opening a model does not import torch."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> "Tensor":
        import torch

        return torch.tensor(self._arrays[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def write_arrays(path: Path, arrays: Mapping[str, "Array | Tensor"]) -> None:
    path.write_bytes(
        safetensors.numpy.save({name: np.asarray(each).copy("C") for name, each in arrays.items()})
    )


def read_arrays(path: Path) -> dict[str, Array]:
    with reading(path):
        return safetensors.numpy.load(path.read_bytes())


def write_store(folder: Path, store: FeatureStore, validation: Validation) -> None:
    own, counts = store.own_places, store.counts
    texts = _Texts(
        place_ids=list(own.ids),
        further_categories=list(own.further_categories),
        users=list(store.users),
        validation=validation,
        max_visitors=store.max_visitors,
    )
    arrays = {
        "index": own.index,
        "position": own.position,
        "category": own.category,
        "popularity": counts.popularity,
        "categories": counts.categories,
    }
    for names, record in (_VISITS, store.visits), (_PROFILES, store.profiles):
        arrays |= dict(zip(names, vars(record).values(), strict=True))
    (folder / _CATALOG).write_bytes(own.catalog.pack())
    (folder / _TEXTS).write_text(texts.model_dump_json(), encoding="utf-8")
    write_arrays(folder / _ARRAYS, arrays)


def read_store(folder: Path) -> tuple[FeatureStore, Validation]:
    with reading(folder / _ARRAYS):
        texts = _Texts.parse((folder / _TEXTS).read_bytes(), folder / _TEXTS)
        catalog = Catalog.unpack((folder / _CATALOG).read_bytes())
        arrays = read_arrays(folder / _ARRAYS)
        columns = arrays["index"], arrays["position"], arrays["category"]
        own = OwnPlaces(catalog, texts.place_ids, *columns, texts.further_categories)
        counts = PlaceCounts(arrays["popularity"], arrays["categories"])
        if texts.format == 1:
            # Only the discovery networks read first visits' hours and contexts, and it has none.
            profiles, arrays["first_hour"] = Profiles.none(), np.zeros_like(arrays["user"])
            arrays["context"] = np.zeros((len(arrays["user"]), CONTEXT), np.float32)
        else:
            profiles = Profiles(*(arrays[name] for name in _PROFILES))
        visits = Visits(*(arrays[name] for name in _VISITS))
    if len(own.ids) != len(own.index) or len(own.places) != len(counts.popularity):
        raise InputError(f"the files in {folder} do not belong to one model")
    return FeatureStore(own, counts, visits, texts.users, profiles, texts.max_visitors), texts.validation
