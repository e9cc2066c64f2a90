"""What a silo agrees to. The operator edits `policy.toml`, and a running agent follows it."""

from datetime import datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, Field

from fedkg.engine.periods import Length
from fedkg.engine.spec import MAX_SILOS, Delta, Epsilon, Name
from fedkg.service.names import find_zone
from fedkg.service.settings import Settings
from fedkg.transport.credentials import Proxy

_TIME = "([01][0-9]|2[0-3]):[0-5][0-9]"
Hours = Annotated[str, Field(pattern=f"^{_TIME}-({_TIME}|24:00)$")]


def _zone(name: object) -> ZoneInfo:
    if not (zone := find_zone(str(name))):
        raise ValueError("no such zone; write it like Europe/Paris")
    return zone


Zone = Annotated[ZoneInfo, BeforeValidator(_zone)]

_DEFAULT_TOTAL = 8.0


class Policy(Settings):
    format: Literal[1] = 1
    epsilon_per_job: Epsilon = Field(default=4.0, description="The most that one job may cost.")
    epsilon_total: Epsilon = Field(
        default=_DEFAULT_TOTAL,
        description="The most that all jobs may cost one user or series, in its whole life.",
    )
    epsilon_per_year: Epsilon | None = Field(
        default=None, description="The most that jobs may cost in any 365 days. Unset: as epsilon_total."
    )
    delta: Delta = Field(default=1e-6, description="All caps are at this delta, whatever a job says.")
    least_cohort: int = Field(
        default=3,
        ge=2,
        le=MAX_SILOS,
        description="With 2, epsilon holds, but the other silo can work out this one's noised vector.",
    )
    least_colluders: int = Field(
        default=1,
        ge=1,
        description="Raises the floor on c, which is never below a third of the trusted silos and this one.",
    )
    max_groups: int = Field(default=10, ge=1, description="The most groups that a job may deal users into.")
    max_steps: int = Field(default=50_000, ge=1, description="The most steps that a job may have.")
    jobs_per_day: int = Field(
        default=50, ge=1, description="The most new jobs in any 24 hours: accepted, offered or received."
    )
    tasks: list[Name] | None = Field(default=None, description='Tasks on offer, as in ["poi"]. Unset: all.')
    datasets: list[Name] | None = Field(default=None, description="Data sets on offer. Unset: all.")
    query_datasets: list[Name] | None = Field(
        default=None,
        description='Data sets of other tasks that statistics jobs may read, as in ["poi"]. Unset: none.',
    )
    periods: dict[Name, Length] | None = Field(
        default=None,
        description='Data sets whose epsilon_total holds for each period, as in {sales = "quarter"}.',
    )
    unit_kinds: dict[Name, Name] | None = Field(
        default=None,
        description='What ids stand for, by data set, as in {parts = "machine"}. Unset: as the task says.',
    )
    approve_jobs: bool = Field(default=False, description="Whether each job waits for `fedkg silo approve`.")
    hours: list[Hours] | None = Field(
        default=None, description='When to train, as in ["22:00-06:00"]. Unset: always.'
    )
    timezone: Zone = Field(default=ZoneInfo("UTC"), description="The time zone of those hours.")
    proxy: Proxy | None = Field(
        default=None, description='An HTTP CONNECT proxy, as in "http://proxy:3128". Read at start-up.'
    )
    follow_moves_to: list[str] = Field(
        default_factory=list,
        description='Announced addresses to dial without `fedkg silo move`, as in ["*.example.org:8443"].',
    )

    @property
    def yearly_epsilon(self) -> float:
        return self.epsilon_per_year or self.epsilon_total

    @property
    def yearly_epsilon_for_open_jobs(self) -> float:
        """A lowered `epsilon_total` leaves units out of an open job, and need not stop it for the rest."""
        return self.epsilon_per_year or max(self.epsilon_total, _DEFAULT_TOTAL)

    def period_length(self, dataset: str) -> Length | None:
        return (self.periods or {}).get(dataset)

    def offers(self, task: str, dataset: str) -> bool:
        return (self.tasks is None or task in self.tasks) and (
            self.datasets is None or dataset in self.datasets
        )

    def is_open(self, moment: datetime) -> bool:
        if self.hours is None:
            return True
        now = f"{moment.astimezone(self.timezone):%H:%M}"
        spans = (span.split("-") for span in self.hours)
        return any(start <= now < end if start < end else not end <= now < start for start, end in spans)
