"""A silo's refusal. The coordinator gets a fixed code, and the operator's log gets the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedkg.errors import RankLostError, StateError, UnreachableError, is_out_of_memory
from fedkg.transport.reasons import reason_in_words
from fedkg_proto import fedkg_pb2 as wire


class Refusal(Exception):
    def __init__(self, reason: wire.Reason.ValueType, cause: str = "") -> None:
        super().__init__(cause or reason_in_words(reason))
        self.reason = reason


@contextmanager
def refusing(reason: wire.Reason.ValueType) -> Iterator[None]:
    """Only for work on what the coordinator sent. A fault in the silo's data must never become a code."""
    try:
        yield
    except (Refusal, UnreachableError, RankLostError, StateError):
        raise
    except Exception as error:
        raise Refusal(
            reason, "this process ran out of memory" if is_out_of_memory(error) else str(error)
        ) from None
