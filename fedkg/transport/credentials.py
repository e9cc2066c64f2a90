"""All that is needed to call a coordinator, in one file. An invitation is such a file too."""

from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from fedkg.errors import InputError, RefusedError
from fedkg.service.settings import Settings
from fedkg.storage.files import write_private
from fedkg.transport.address import Address
from fedkg_crypto.certificates import Certificate, Role, TlsKey
from fedkg_crypto.errors import SecurityError

Proxy = Annotated[str, Field(pattern=r"^http://([^@/?#\s]+@)?[^@/?#\s]+:[0-9]{1,5}/?$")]
"""gRPC would take what comes before a `?` or `#` for the proxy's host. In a password, write %3F and %23."""


class Credentials(Settings):
    format: Literal[1] = 1
    address: Address
    authority: str
    certificate: str
    key: str = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            credentials = cls.parse(path.read_text(encoding="utf-8-sig", errors="replace"), path)
            credentials.own.check(
                authority=Certificate(credentials.authority), key=TlsKey.from_pem(credentials.key)
            )
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except SecurityError as error:
            raise InputError(f"{path}: {error}") from None
        return credentials

    def write(self, path: Path) -> None:
        write_private(path, self.model_dump_json(indent=2))

    def reissued(self, certificate: str, key: TlsKey) -> Self:
        Certificate(certificate).check(authority=Certificate(self.authority), key=key)
        return self.parse(self.model_dump() | {"certificate": certificate, "key": key.to_pem()})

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
