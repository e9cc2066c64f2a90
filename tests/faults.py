"""Faults for real services. Each is called in the service's own process, before its command."""

import os
import signal
import sys
import time
from unittest.mock import patch

import torch

from fedkg.privacy.population import Population
from fedkg.serving import server
from fedkg.transport import client, pieces
from fedkg.transport.client import Client
from fedkg_coordinator import blobs, cohort, mailbox, runner, training
from fedkg_crypto.secure_sum import RunningSum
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


def small_pieces():
    """A piece that was added twice or never leaves its masks on, which fails the job here."""
    for module in pieces, blobs, cohort, training:
        module.PIECE_BYTES = 4096
    total = RunningSum.total

    def checked(self, *, grid):
        summed = total(self, grid=grid)
        assert abs(summed).max() < 2**20 * grid
        return summed

    RunningSum.total = checked
    skip_refits()


def deliver_twice_and_backwards():
    small_pieces()
    deliver = Client.deliver

    def twice(self, ticket, release):
        with patch.object(client, "later_offsets", lambda length: [*pieces.later_offsets(length)[::-1]] * 2):
            deliver(self, ticket, release)

    Client.deliver = twice


def deliver_some():
    """Every other piece, and then the rest under a wrong ticket."""
    small_pieces()
    deliver = Client.deliver

    def partly(self, ticket, release):
        with patch.object(client, "later_offsets", lambda length: pieces.later_offsets(length)[::2]):
            deliver(self, ticket, release)
        deliver(self, ticket ^ 1, release)

    Client.deliver = partly


def drain_at_once():
    server._DRAIN_S = 0.1
