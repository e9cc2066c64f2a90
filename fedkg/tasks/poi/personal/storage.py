"""The files of a next-place model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Literal

import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.tasks.poi.common.catalog import Catalog
from fedkg.tasks.poi.common.statistics import Profile
from fedkg.tasks.poi.personal.collaborative_features import Visits
from fedkg.tasks.poi.personal.evaluation import Accuracy
from fedkg.tasks.poi.personal.feature_store import FeatureStore
from fedkg.tasks.poi.personal.own_places import OwnPlaces

_CATALOG = "catalog.bin"
_TEXTS = "places.json"
_ARRAYS = "places.safetensors"
GENERATOR = "generator.safetensors"

Validation = Mapping[str, Mapping[str, Accuracy]]


class _Texts(Settings):
    format: Literal[1] = 1
    place_ids: list[str]
    further_categories: list[str]
    users: list[str]
    validation: Validation


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    except (SafetensorError, KeyError, RuntimeError):
        raise InputError(f"{path} is damaged, or comes from another version of fedkg") from None


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    path.write_bytes(safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path):
        return safetensors.torch.load(path.read_bytes())


def write_knowledge(folder: Path, knowledge: FeatureStore, validation: Validation) -> None:
    own, profile = knowledge.own_places, knowledge.profile
    texts = _Texts(
        place_ids=list(own.ids),
        further_categories=list(own.further_categories),
        users=list(knowledge.users),
        validation=validation,
    )
    arrays = {
        "index": own.index,
        "position": own.position,
        "category": own.category,
        "popularity": profile.popularity,
        "categories": profile.categories,
    } | vars(knowledge.visits)
    (folder / _CATALOG).write_bytes(own.catalog.pack())
    (folder / _TEXTS).write_text(texts.model_dump_json(), encoding="utf-8")
    (folder / _ARRAYS).write_bytes(safetensors.numpy.save(arrays))


def read_knowledge(folder: Path) -> tuple[FeatureStore, Validation]:
    with reading(folder / _ARRAYS):
        texts = _Texts.parse((folder / _TEXTS).read_bytes(), folder / _TEXTS)
        catalog = Catalog.unpack((folder / _CATALOG).read_bytes())
        arrays = safetensors.numpy.load((folder / _ARRAYS).read_bytes())
        own = OwnPlaces(
            catalog,
            texts.place_ids,
            arrays["index"],
            arrays["position"],
            arrays["category"],
            texts.further_categories,
        )
        profile = Profile(arrays["popularity"], arrays["categories"])
        visits = Visits(*(arrays[field.name] for field in fields(Visits)))
    if len(own.ids) != len(own.index) or len(own.places) != len(profile.popularity):
        raise InputError(f"the files in {folder} do not belong to one model")
    return FeatureStore(own, profile, visits, texts.users), texts.validation
