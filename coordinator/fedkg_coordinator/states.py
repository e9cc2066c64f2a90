"""A job's states, and every move between them."""

from enum import StrEnum


class JobState(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    FAILED = "failed"


RUNNABLE = frozenset({JobState.QUEUED, JobState.WAITING, JobState.RUNNING})
UNENDED = RUNNABLE | {JobState.PAUSED}

REACHED_FROM = {
    JobState.QUEUED: frozenset({JobState.PAUSED}),
    JobState.WAITING: RUNNABLE,
    JobState.RUNNING: RUNNABLE,
    JobState.PAUSED: RUNNABLE,
    JobState.FINISHED: RUNNABLE,
    JobState.CANCELLED: UNENDED,
    JobState.FAILED: RUNNABLE,
}

SELF_PAUSED = "by the coordinator: "
"""How the reason begins when a job has paused itself. No admin's name has a space."""

STATE_OF_ACTION = {"pause": JobState.PAUSED, "resume": JobState.QUEUED, "cancel": JobState.CANCELLED}
