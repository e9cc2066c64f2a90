"""The entry point of `torchrun --rdzv-backend fedkg`. torch loads it while its own import is under way."""

from collections.abc import Callable
from typing import Any


def backend() -> Callable[[Any], Any]:
    def handler(parameters: Any) -> Any:
        from fedkg_silo.rank_launcher import without_rendezvous

        if parameters.max_nodes > 1:
            raise ValueError("this backend is for one machine; for several, use `fedkg silo run --machines`")
        return without_rendezvous(parameters.backend)

    return handler
