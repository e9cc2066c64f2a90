from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch

from fedkg.privacy import release
from fedkg.storage import journal
from fedkg.task.registry import get_task
from fedkg_silo import ledger
from roll_call import PEOPLE, RollCall, RollCallCoordinator


@pytest.fixture
def clock(monkeypatch):
    """The silos' clock. It moves a little at each reading, and otherwise only when a test moves it."""

    class Clock(datetime):
        moment = datetime(2030, 1, 15, tzinfo=UTC)

        @classmethod
        def now(cls, zone=UTC):
            cls.moment += timedelta(milliseconds=2)
            return cls.moment

        @classmethod
        def advance(cls, days):
            cls.moment += timedelta(days=days)

    for module in ledger, journal:
        monkeypatch.setattr(module, "datetime", Clock)
    return Clock


@pytest.fixture
def roll_call(monkeypatch):
    """Turns the next-place task into a roll call with no noise, so that a total names all who were in it."""
    stages = [RollCall(name="roll call", rounds=1, steps=3, weight=1)]
    monkeypatch.setattr(get_task("poi"), "stages", lambda settings: stages)
    monkeypatch.setattr(get_task("poi"), "initial_state", lambda *_: {"model": torch.zeros(PEOPLE)})
    monkeypatch.setattr(
        release, "rounded_gaussian", lambda centres, deviation: np.zeros(len(centres), np.int64)
    )


@pytest.fixture
def hub(tmp_path, clock, roll_call):
    return RollCallCoordinator(tmp_path, clock)
