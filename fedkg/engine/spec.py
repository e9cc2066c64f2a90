"""Jobs as data: what an admin asks for, and the fixed form that every silo is shown."""

import math
import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from fedkg.engine.periods import PERIOD, Period
from fedkg.engine.plan import lay_out
from fedkg.errors import InputError, RefusedError
from fedkg.service.names import NAME
from fedkg.service.settings import Settings
from fedkg.task.registry import get_task, pinned_digest
from fedkg.task.stage import Stage, Step
from fedkg_crypto.hashing import sha256
from fedkg_proto import PROTOCOL

Name = Annotated[str, Field(pattern=f"^{NAME}$")]
MIN_EPSILON, MAX_EPSILON = 0.01, 100
Epsilon = Annotated[float, Field(ge=MIN_EPSILON, le=MAX_EPSILON)]
Delta = Annotated[float, Field(ge=1e-12, le=1e-3)]
MAX_SILOS = 200


def third_of(silos: int) -> int:
    """The default c: the most silos that are no more than a third of `silos`, and at least 1."""
    return max(1, silos // 3)


class _Choices(Settings):
    task: Name
    epsilon: Epsilon = 4.0
    delta: Delta = 1e-6
    max_units: int = Field(default=100_000_000, ge=1, le=10**10)
    """A bound on all silos' units together. It decides whether releases use 32-bit or 64-bit integers."""
    groups: int = Field(default=1, ge=1, le=1000)
    deadline_s: float = Field(default=120, ge=0.1, le=86_400)
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Fixes the initial weights and the units' draws. It never reaches noise or keys."""
    settings: dict[str, Any] = Field(default_factory=dict)

    def task_settings(self) -> Any:
        return get_task(self.task).settings_class.parse(self.settings, f"{self.task} settings")


class JobRequest(_Choices):
    dataset: Name | None = None
    """The name under which silos registered their data. By default the task's."""
    colluders: int | None = Field(default=None, ge=1, le=MAX_SILOS)
    least_cohort: int | None = Field(default=None, ge=2, le=MAX_SILOS)
    start_from: Annotated[int, Field(ge=0)] | Literal["latest"] | None = None
    period: str | None = None
    """The job reads only rows from this period. `last-month` and the like count from the job's creation."""

    def at(self, moment: datetime) -> Self:
        """The request with a relative period resolved, for a job that starts at this local time."""
        if self.period is None:
            return self
        if not get_task(self.task).has_dates:
            raise InputError(f"the task {self.task} has no dates, so a job cannot name a period")
        return self.model_copy(update={"period": str(Period.parse(self.period, moment))})

    def fix(self, *, number: int, cost: float, public: bytes, roster_size: int, floor: int = 1) -> "JobSpec":
        """Resolves the defaults into the job that silos see. The default c is at least `floor`."""
        colluders = self.colluders or max(third_of(roster_size), floor)
        least_cohort = self.least_cohort or colluders + 2
        if not self.colluders and floor > third_of(roster_size):
            least_cohort = max(least_cohort, colluders + 2)
        if not cohort_is_safe(least_cohort, colluders, pairs=True):
            raise InputError(f"with c = {colluders} the least cohort must be at least {colluders + 2}")
        return JobSpec.parse(
            self.at(datetime.now(UTC)).model_dump(exclude={"start_from"})
            | {
                "protocol": PROTOCOL,
                "task_version": get_task(self.task).version,
                "task_digest": pinned_digest(self.task),
                "number": number,
                "nonce": os.urandom(16).hex(),
                "dataset": self.dataset or self.task,
                # Just under, so that another machine's rounding cannot put it over an equal cap.
                "cost": cost * (1 - 1e-8),
                "colluders": colluders,
                "least_cohort": least_cohort,
                "public": sha256(public).hex(),
                "settings": self.task_settings().model_dump(mode="json"),
            }
        )


def cohort_is_safe(members: int, colluders: int, *, pairs: bool) -> bool:
    """With fewer than two honest members, the colluders could work out one silo's noised vector."""
    return members >= colluders + 2 or (pairs and members == 2 and colluders == 1)


class JobSpec(_Choices):
    protocol: int
    task_version: int
    task_digest: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """Of a user's task's source. A built-in task has none, and its jobs leave the field out."""
    number: int = Field(ge=0, lt=2**63)
    nonce: str = Field(max_length=64)
    """Keeps jobs apart even when a restored coordinator uses a number again."""
    dataset: Name
    cost: float = Field(gt=1e-9, le=1000)
    """In mu². Silos go by this alone: `epsilon` and `delta` only record what the admin asked for."""
    colluders: int = Field(ge=1, le=MAX_SILOS)
    least_cohort: int = Field(ge=2, le=MAX_SILOS)
    public: str = Field(pattern="^[0-9a-f]{64}$")
    """The SHA-256 of the catalogue."""
    period: str | None = Field(default=None, pattern=f"^{PERIOD}$")
    """The job reads no row outside it. None means the whole history."""

    @classmethod
    def from_bytes(cls, text: bytes) -> Self:
        return cls.parse(text, "the job")

    def to_bytes(self) -> bytes:
        return self.model_dump_json(exclude=None if self.task_digest else {"task_digest"}).encode()

    def check_versions(self, *, finished: bool = False) -> None:
        """Raises unless this release can run the job or, if it has `finished`, use its model."""
        ours = get_task(self.task).version
        # Groups are charged separately, so units must keep their groups from a job's start to its end.
        oldest = 1 if finished or self.groups == 1 else PROTOCOL
        if not oldest <= self.protocol <= PROTOCOL or not (
            self.task_version == ours or (finished and self.earlier_stages)
        ):
            raise RefusedError(
                f"the job needs protocol {self.protocol} and {self.task} version {self.task_version}; "
                f"this fedkg has protocol {PROTOCOL} and {self.task} version {ours}"
            )
        # A finished model goes by the version alone, so that an edited comment does not strand it.
        if not finished and self.task_digest != (digest := pinned_digest(self.task)):
            raise RefusedError(
                f"the job needs the task {self.task} with the source {self.task_digest!s:.12}, and this "
                f"process runs {digest!s:.12}; install the same package, and restart"
            )

    @property
    def earlier_stages(self) -> Sequence[Stage] | None:
        """If the job has an earlier version of the task, whose results this one can use."""
        task = get_task(self.task)
        return (
            task.earlier_stages(self.task_settings(), self.task_version)
            if self.task_version < task.version
            else None
        )

    @cached_property
    def steps(self) -> list[Step]:
        return lay_out(self.earlier_stages or get_task(self.task).stages(self.task_settings()), self.groups)

    def personalises_after(self, step: Step) -> bool:
        return (step.ends_round and step.stage.personalise) or step.index == len(self.steps) - 1

    def cost_of(self, steps: Iterable[Step]) -> float:
        """What these steps cost the units of the group that they cost most."""
        shares: dict[int, list[float]] = {}
        for step in steps:
            shares.setdefault(step.group, []).append(step.share)
        return self.cost * max(map(math.fsum, shares.values()), default=0.0)
