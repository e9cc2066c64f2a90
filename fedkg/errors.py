"""Failures that a user can act on. Each is one line that names its cause, and has a stable exit code."""


class FedkgError(Exception):
    exit_code = 1


class InputError(FedkgError):
    """A file, option or message is malformed. Nothing was changed."""

    exit_code = 2


class RefusedError(FedkgError):
    """Going on would break a privacy or security rule."""

    exit_code = 3


class UnreachableError(FedkgError):
    """The other side did not answer. Trying again may work."""

    exit_code = 4


class RankLostError(FedkgError):
    """One of a silo's ranks has gone, with its share of the units. All must start again."""

    exit_code = UnreachableError.exit_code


class StateError(FedkgError):
    """Stored state is missing, damaged, locked or cannot be written."""

    exit_code = 5


class JobError(FedkgError):
    """A job that was being watched failed or was cancelled."""

    exit_code = 6


def is_out_of_memory(error: Exception) -> bool:
    """torch's classes go by name, so that commands which read only the ledger need not load torch."""
    # Its CPU allocator has no exception class of its own.
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
