"""Command-line options that a task declares. Importing this is quick."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    """`Option("known_ahead", ...)` is the flag `--known-ahead`. Tasks that use one name share its flag."""

    name: str
    help: str
    type: Any = str
    """`str`, `int`, `float` or `Path`; or `list`, for names between commas."""
    choices: tuple[str, ...] = ()

    def check(self, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            raise ValueError(f"{self.name}: choose from {', '.join(self.choices)}")
        if not isinstance(value, self.type | str):
            raise ValueError(f"{self.name}: expected a {self.type.__name__}")
