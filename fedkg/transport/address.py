"""`host:port`, checked before it reaches gRPC, which would also take `unix:` and other schemes."""

import re
from typing import Annotated

from pydantic import AfterValidator

_HOST = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}|\[[0-9A-Fa-f:.]+\]"


def host_and_port(address: str) -> tuple[str, int]:
    match = re.fullmatch(rf"({_HOST}):([0-9]{{1,5}})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return match[1].strip("[]"), int(match[2])


def _checked(address: str) -> str:
    host_and_port(address)
    return address


Address = Annotated[str, AfterValidator(_checked)]
