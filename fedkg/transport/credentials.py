"""All that is needed to call a coordinator, in one file. An invitation is such a file too."""

from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from fedkg.errors import InputError, RefusedError
from fedkg.service.settings import Settings
from fedkg.storage.files import locked, write_private
from fedkg.transport.address import Address
from fedkg_crypto.certificates import Certificate, Role, TlsKey
from fedkg_crypto.errors import SecurityError

Proxy = Annotated[str, Field(pattern=r"^http://([^@/?#\s]+@)?[^@/?#\s]+:[0-9]{1,5}/?$")]
"""gRPC would take what comes before a `?` or `#` for the proxy's host. In a password, write %3F and %23."""


class Credentials(Settings):
    format: Literal[1, 2] = 2
    """Version 1 has one authority and one address, and reads as it is."""
    address: Address
    next_address: Address | None = None
    """Approved on this side, and dialled when `address` does not answer."""
    announced_address: Address | None = None
    """The coordinator's word alone."""
    authority: str = Field(max_length=1 << 13)
    """The trusted authorities, newest first: two during a rotation."""
    certificate: str = Field(max_length=1 << 13)
    key: str = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_text(encoding="utf-8-sig", errors="replace"), path)._checked()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except SecurityError as error:
            raise InputError(f"{path}: {error}") from None

    def write(self, path: Path) -> None:
        write_private(path, self.model_dump_json(indent=2, exclude_none=True))

    @classmethod
    def update(cls, path: Path, **changes: str | None) -> Self:
        """Under a lock, since an agent and an operator's command may both be changing the file."""
        with locked(path.with_suffix(".lock")):
            credentials = cls.read(path).changed(**changes)
            credentials.write(path)
        return credentials

    def changed(self, **changes: str | None) -> Self:
        return self.parse(self.model_dump(exclude={"format"}) | changes, "credentials")._checked()

    def _checked(self) -> Self:
        issuer = next((a for a in self.authorities if a.name == self.own.issuer), self.authorities[0])
        self.own.check(authority=issuer, key=TlsKey.from_pem(self.key))
        return self

    @cached_property
    def authorities(self) -> list[Certificate]:
        return Certificate.all_in(self.authority)

    @cached_property
    def own(self) -> Certificate:
        return Certificate(self.certificate)

    def check_not_expired(self) -> None:
        if self.own.expires < datetime.now(UTC):
            subject = self.own.subject
            what = "invitation" if subject.role is Role.INVITATION else "certificate"
            raise RefusedError(
                f"the {what} of {subject.name} expired at {self.own.expires:%Y-%m-%d %H:%M:%S} UTC; "
                f"ask an admin for `fedkg admin invite {subject.name}`, and join with that"
            )
