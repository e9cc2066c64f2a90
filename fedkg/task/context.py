"""What is public about a job, as a task sees it."""

from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

SettingsT = TypeVar("SettingsT", default=Any)
PublicT = TypeVar("PublicT", default=Any)


@dataclass(frozen=True, eq=False, kw_only=True)
class Context(Generic[SettingsT, PublicT]):
    settings: SettingsT
    public: PublicT
    """The job's public table, such as the catalogue of places."""
    seed: int
