"""The certificate authority and, during a rotation, the one before it.

During the overlap the new one issues every member's certificate, and both are trusted. The server's own
certificate is still from the previous one, which is all that a member who has been away can verify.
"""

from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from fedkg.errors import StateError
from fedkg.service.settings import Settings
from fedkg.storage.files import locked, write_private
from fedkg_crypto.certificates import Authority, Certificate, TlsKey

FILE = "authorities.json"
VERSION_1_FILES = "ca.key", "ca.pem"


class _Entry(Settings):
    key: str = Field(repr=False)
    certificate: str

    def opened(self) -> Authority:
        authority = Authority(TlsKey.from_pem(self.key), Certificate(self.certificate))
        authority.certificate.check(authority=authority.certificate, key=authority.key)
        return authority


class Authorities(Settings):
    format: Literal[2] = 2
    entries: list[_Entry] = Field(min_length=1, max_length=2)
    """Newest first."""

    @classmethod
    def of(cls, *trusted: Authority) -> Self:
        return cls(entries=[_Entry(key=a.key.to_pem(), certificate=a.certificate.pem) for a in trusted])

    @cached_property
    def trusted(self) -> list[Authority]:
        return [entry.opened() for entry in self.entries]

    @property
    def issuing(self) -> Authority:
        return self.trusted[0]

    @property
    def serving(self) -> Authority:
        return self.trusted[-1]

    @property
    def rotating(self) -> bool:
        return len(self.entries) > 1

    @cached_property
    def names(self) -> list[str]:
        return [authority.certificate.name for authority in self.trusted]

    @property
    def pem(self) -> str:
        return "".join(entry.certificate for entry in self.entries)

    def write(self, folder: Path) -> None:
        write_private(folder / FILE, self.model_dump_json(indent=2))


def migrate(folder: Path) -> None:
    """From version 1: a key and a certificate in two files, which could not be replaced in one step."""
    paths = [folder / name for name in VERSION_1_FILES]
    if not any(path.exists() for path in paths):
        return
    with locked(folder / "authorities.lock"):
        if not (folder / FILE).exists():
            if missing := [path for path in paths if not path.exists()]:
                raise StateError(f"{missing[0]} is missing")
            key, certificate = (path.read_text("ascii", "replace") for path in paths)
            Authorities.of(_Entry(key=key, certificate=certificate).opened()).write(folder)
        for path in paths:
            path.unlink(missing_ok=True)
