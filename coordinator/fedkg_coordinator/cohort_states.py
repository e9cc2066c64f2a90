"""A cohort's phases, and every move between them. Nothing here does I/O.

Members release only in RELEASING. A new cohort reaches it by agreeing keys and then through the ready
phase, which costs no budget. A step that is lost dissolves the cohort, so the ready phase follows it too.
"""

from enum import Enum, auto


class Phase(Enum):
    DISSOLVED = auto()
    OFFERING = auto()
    """The roster is asked whether it accepts the job."""
    AGREEING_KEYS = auto()
    FORMED = auto()
    PREPARING = auto()
    """The ready phase: members do a step's work, and release nothing."""
    READY = auto()
    RELEASING = auto()
    BETWEEN_STEPS = auto()


class Event(Enum):
    OFFER = auto()
    PROPOSE = auto()
    KEYS_AGREED = auto()
    MEMBERS_UNCHANGED = auto()
    PREPARE = auto()
    ALL_READY = auto()
    REQUEST_RELEASES = auto()
    STEP_SUMMED = auto()
    DISSOLVE = auto()


TRANSITIONS = {
    (Phase.DISSOLVED, Event.OFFER): Phase.OFFERING,
    (Phase.BETWEEN_STEPS, Event.OFFER): Phase.OFFERING,
    (Phase.OFFERING, Event.MEMBERS_UNCHANGED): Phase.BETWEEN_STEPS,
    (Phase.OFFERING, Event.PROPOSE): Phase.AGREEING_KEYS,
    (Phase.AGREEING_KEYS, Event.PROPOSE): Phase.AGREEING_KEYS,
    (Phase.AGREEING_KEYS, Event.KEYS_AGREED): Phase.FORMED,
    (Phase.FORMED, Event.PREPARE): Phase.PREPARING,
    (Phase.BETWEEN_STEPS, Event.PREPARE): Phase.PREPARING,
    (Phase.PREPARING, Event.ALL_READY): Phase.READY,
    (Phase.READY, Event.REQUEST_RELEASES): Phase.RELEASING,
    (Phase.BETWEEN_STEPS, Event.REQUEST_RELEASES): Phase.RELEASING,
    (Phase.RELEASING, Event.STEP_SUMMED): Phase.BETWEEN_STEPS,
} | {(phase, Event.DISSOLVE): Phase.DISSOLVED for phase in Phase}
