"""What happens when one unit's vector cannot be computed."""

import logging
from collections.abc import Callable

import torch

from fedkg.errors import FedkgError, RefusedError, is_out_of_memory

log = logging.getLogger(__name__)

OnFault = Callable[[Exception], None]


def count_as_zero(error: Exception) -> None:
    """In a silo. Raising would let one unit silence the whole silo, which the coordinator would see."""
    log.error("a unit's vector could not be computed and counts as zero", exc_info=error)


def stop(error: Exception) -> None:
    """In `simulate`, where nobody is watching and a fault should be found."""
    raise FedkgError(f"a user's or series' contribution could not be computed: {error}") from error


def raise_unless_the_units_own(error: Exception) -> None:
    """Re-raises errors that one unit's rows did not cause.

    Counting a unit as zero when memory runs out would make its vector depend on the other units.
    """
    if is_out_of_memory(error):
        raise MemoryError(str(error)) from error
    if isinstance(error, RefusedError | torch.AcceleratorError):
        raise error
