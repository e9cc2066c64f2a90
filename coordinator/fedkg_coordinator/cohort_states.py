"""A cohort's phases, and every move between them. Nothing here does I/O.

Members release only in RELEASING, which cannot be reached without agreeing keys. A step that is lost
dissolves the cohort, so its keys never serve another set of members.
"""

from enum import Enum, auto


class Phase(Enum):
    DISSOLVED = auto()
    OFFERING = auto()
    """The roster is asked whether it accepts the job."""
    AGREEING_KEYS = auto()
    FORMED = auto()
    RELEASING = auto()


class Event(Enum):
    OFFER = auto()
    PROPOSE = auto()
    KEYS_AGREED = auto()
    MEMBERS_UNCHANGED = auto()
    REQUEST_RELEASES = auto()
    STEP_SUMMED = auto()
    DISSOLVE = auto()


TRANSITIONS = {
    (Phase.DISSOLVED, Event.OFFER): Phase.OFFERING,
    (Phase.FORMED, Event.OFFER): Phase.OFFERING,
    (Phase.OFFERING, Event.MEMBERS_UNCHANGED): Phase.FORMED,
    (Phase.OFFERING, Event.PROPOSE): Phase.AGREEING_KEYS,
    (Phase.AGREEING_KEYS, Event.PROPOSE): Phase.AGREEING_KEYS,
    (Phase.AGREEING_KEYS, Event.KEYS_AGREED): Phase.FORMED,
    (Phase.FORMED, Event.REQUEST_RELEASES): Phase.RELEASING,
    (Phase.RELEASING, Event.STEP_SUMMED): Phase.FORMED,
} | {(phase, Event.DISSOLVE): Phase.DISSOLVED for phase in Phase}
