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
    path = _folder(home, dataset) / _LABEL
    return _Label.parse(path.read_bytes(), path) if path.exists() else None


def stored_job(home: Home, dataset: str) -> bytes | None:
    label = _label(home, dataset)
    return bytes.fromhex(label.job) if label else None


def stored_spec(home: Home, dataset: str) -> JobSpec | None:
    label = _label(home, dataset)
    return label.spec if label else None


@dataclass(frozen=True)
class SharedModel:
    job_hash: bytes
    job: Job
    state: State
    final: bool

    def store(self, home: Home) -> None:
        with replacing(_folder(home, self.job.spec.dataset)) as draft:
            draft.mkdir()
            (draft / _LABEL).write_text(_Label(job=self.job_hash.hex(), spec=self.job.spec).model_dump_json())
            (draft / _PUBLIC).write_bytes(self.job.public)
            (draft / _STATE).write_bytes(Part.pack(self.state).data)
            write_checksums(draft)

    @classmethod
    def stored(cls, home: Home, dataset: str) -> Self:
        label, folder = _label(home, dataset), _folder(home, dataset)
        if label is None:
            raise InputError(
                f"no job on {dataset} has finished yet, so there is no shared model to start from"
            )
        check_checksums(folder)
        label.spec.check_versions(finished=True)
        job = Job(label.spec, (folder / _PUBLIC).read_bytes())
        return cls(
            bytes.fromhex(label.job), job, Part.unpack((folder / _STATE).read_bytes()).tensors, final=True
        )
