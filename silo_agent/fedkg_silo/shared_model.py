"""The last finished job's shared model, kept so that refitting needs no coordinator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from fedkg.engine.job import Job
from fedkg.engine.snapshot import Part
from fedkg.engine.spec import JobSpec
from fedkg.errors import InputError
from fedkg.service.settings import Settings
from fedkg.storage.checksums import check_checksums, write_checksums
from fedkg.storage.files import replacing
from fedkg.task.stage import State
from fedkg_silo.home import Home

_LABEL, _PUBLIC, _STATE = "job.json", "public.bin", "state.safetensors"


class _Label(Settings):
    format: Literal[1] = 1
    job: str = Field(pattern="^[0-9a-f]{64}$")
    spec: JobSpec


def _folder(home: Home, dataset: str) -> Path:
    return home.dataset_folder(dataset) / "shared"


def _label(home: Home, dataset: str) -> _Label | None:
    folder = _folder(home, dataset)
    return _label_in(folder) if (folder / _LABEL).exists() else None


def _label_in(folder: Path) -> _Label:
    return _Label.parse((folder / _LABEL).read_bytes(), folder / _LABEL)


def spec_in(folder: Path) -> JobSpec:
    return _label_in(folder).spec


def stored_job(home: Home, dataset: str) -> bytes | None:
    label = _label(home, dataset)
    return bytes.fromhex(label.job) if label else None


def stored_spec(home: Home, dataset: str) -> JobSpec | None:
    label = _label(home, dataset)
    return label.spec if label else None


def no_shared_model(dataset: str) -> InputError:
    return InputError(f"no job on {dataset} has finished yet, so there is no shared model to start from")


@dataclass(frozen=True)
class SharedModel:
    job_hash: bytes
    job: Job
    state: State
    final: bool

    def store(self, home: Home) -> None:
        self.write(_folder(home, self.job.spec.dataset))

    def write(self, folder: Path) -> None:
        with replacing(folder) as draft:
            draft.mkdir()
            (draft / _LABEL).write_text(_Label(job=self.job_hash.hex(), spec=self.job.spec).model_dump_json())
            (draft / _PUBLIC).write_bytes(self.job.public)
            (draft / _STATE).write_bytes(Part.pack(self.state).data)
            write_checksums(draft)

    @classmethod
    def stored(cls, home: Home, dataset: str) -> Self:
        if _label(home, dataset) is None:
            raise no_shared_model(dataset)
        return cls.read(_folder(home, dataset))

    @classmethod
    def read(cls, folder: Path) -> Self:
        label = _label_in(folder)
        check_checksums(folder)
        label.spec.check_versions(finished=True)
        job = Job(label.spec, (folder / _PUBLIC).read_bytes())
        return cls(
            bytes.fromhex(label.job), job, Part.unpack((folder / _STATE).read_bytes()).tensors, final=True
        )
