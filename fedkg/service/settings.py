"""The base of every settings class, and how settings are parsed."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedkg.errors import InputError


class Settings(BaseModel):
    """Frozen, and strict about unknown names, so that a typing error cannot leave a default in force."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | str | bytes, source: object = "settings") -> Self:
        """Validate a mapping or JSON text, naming every fault at once."""
        try:
            if isinstance(values, str | bytes):
                return cls.model_validate_json(values)
            return cls.model_validate(values)
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"
                for fault in error.errors()
            )
            raise InputError(f"{source}: {'; '.join(fault.removeprefix(': ') for fault in faults)}") from None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls.parse(read_toml(path), path)

    def to_toml(self) -> str:
        """One line a setting, each after its description."""
        lines = []
        for name, value in self.model_dump(mode="json").items():
            if description := type(self).model_fields[name].description:
                lines.append(f"\n# {description}")
            lines.append(f"# {name} =" if value is None else f"{name} = {toml_value(value)}")
        return "\n".join(lines) + "\n"


def toml_value(value: Any) -> str:
    """JSON's spelling is TOML's too, except for tables and nulls."""
    if isinstance(value, Mapping):
        pairs = (
            f"{toml_value(name)} = {toml_value(item)}" for name, item in value.items() if item is not None
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
