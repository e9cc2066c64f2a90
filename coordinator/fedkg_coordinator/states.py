"""A job's states, and every move between them."""

from enum import StrEnum


class State(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    FAILED = "failed"


RUNNABLE = frozenset({State.QUEUED, State.WAITING, State.RUNNING})
UNENDED = RUNNABLE | {State.PAUSED}

REACHED_FROM = {
    State.QUEUED: frozenset({State.PAUSED}),
    State.WAITING: RUNNABLE,
    State.RUNNING: RUNNABLE,
    State.PAUSED: RUNNABLE,
    State.FINISHED: RUNNABLE,
    State.CANCELLED: UNENDED,
    State.FAILED: RUNNABLE,
}

STATE_OF_ACTION = {"pause": State.PAUSED, "resume": State.QUEUED, "cancel": State.CANCELLED}
