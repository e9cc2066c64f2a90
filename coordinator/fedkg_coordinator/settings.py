"""`coordinator.toml`, which `coordinator init` writes."""

from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from fedkg.service.settings import Settings
from fedkg.transport.address import Address, host_and_port

_ANY_HOST = ("0.0.0.0", "::")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class CoordinatorSettings(Settings):
    format: Literal[1] = 1
    address: Address = Field(description="Where silos and admins dial. Invitations carry it.")
    other_names: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,253}$")]] = Field(
        default_factory=list, description="Further DNS names and IP addresses for the server's certificate."
    )
    listen: Address | None = Field(
        default=None, description="Unset: the address's port, on loopback if the address is, else everywhere."
    )
    certificate_lifetime_s: int = Field(
        default=30 * 86_400, ge=3, le=366 * 86_400, description="Certificates renew after a third of this."
    )
    keep_models: int = Field(
        default=20, ge=1, description="How many ended jobs keep their models, besides each data set's latest."
    )

    @property
    def certificate_lifetime(self) -> timedelta:
        return timedelta(seconds=self.certificate_lifetime_s)

    @property
    def listen_address(self) -> str:
        host, port = host_and_port(self.address)
        default = (
            {"localhost": f"127.0.0.1:{port}"}.get(host, self.address)
            if host in _LOOPBACK
            else f"[::]:{port}"
        )
        return self.listen or default

    @property
    def local_address(self) -> str:
        """Where an admin on the coordinator's own machine dials."""
        host, port = host_and_port(self.listen_address)
        return f"127.0.0.1:{port}" if host in _ANY_HOST else self.listen_address

    @property
    def certificate_names(self) -> list[str]:
        hosts = (host_and_port(address)[0] for address in (self.address, self.local_address))
        return list(dict.fromkeys([*hosts, *self.other_names]))
