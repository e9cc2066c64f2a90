"""Names of silos, admins and data sets. They become folder names, labels and certificate subjects."""

import re

from fedkg.errors import InputError

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def checked_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"{name!r} cannot be a name: use up to 63 letters, digits, '-', '_' or '.'")
    return name
