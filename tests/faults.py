"""Faults for real services. Each is called in the service's own process, before its command."""

import os
import signal
import sys
import time

import torch

from fedkg.privacy.population import Population
from fedkg_coordinator import cohort, mailbox, runner
from fedkg_silo.responder import Responder
from fedkg_silo.worker import Worker


def slow(factor, extra_s):
    """Every answer takes `factor` times as long. `extra_s` is added to the first of each kind."""
    answer = Responder.answer

    def slowly(self, instruction):
        began = time.thread_time()
        report = answer(self, instruction)
        time.sleep(
            (factor - 1) * (time.thread_time() - began) + extra_s.pop(instruction.WhichOneof("kind"), 0)
        )
        return report

    Responder.answer = slowly


def _before(kind, from_step, act):
    answer = Responder.answer

    def faulty(self, instruction):
        step = max(instruction.step.params.step, instruction.prepare.params.step)
        if instruction.HasField(kind) and step >= from_step:
            act()
        return answer(self, instruction)

    Responder.answer = faulty


def slow_while(path):
    """Each step takes a second longer while the file exists, so that a job outlasts what a test does."""
    _before("step", 0, lambda: time.sleep(path.exists()))


def stall(kind, from_step=0):
    """For ever, while the heartbeat goes on."""
    _before(kind, from_step, lambda: time.sleep(3600))


def die(kind, from_step=0):
    _before(kind, from_step, lambda: os.kill(os.getpid(), signal.SIGKILL))


def run_out_of_memory():
    Population._inputs_of = lambda *_: torch.empty(1 << 60, dtype=torch.uint8)


def skip_refits():
    """Personal models would take most of a test's time."""
    Worker.refit = lambda *_: None


def impatient(work_limit_deadlines):
    """For a coordinator: the same rules on a shorter time scale."""
    mailbox.WORK_LIMIT_DEADLINES = cohort.WORK_LIMIT_DEADLINES = work_limit_deadlines
    runner.STOP_GRACE_S = 1


def import_first_from(folder):
    """The service gets that folder's copy of a package, in place of the one that the others have."""
    sys.path.insert(0, str(folder))
