"""A task that learns nothing, so that a step takes only the engine's own time."""

from types import SimpleNamespace

import torch

import fedkg


class Idle(fedkg.Stage):
    @staticmethod
    def encode(prepared, unit, rng):
        return None

    def query(self, context, state):
        return fedkg.Statistic(len(state["model"]))

    def apply_update(self, context, step, state, total):
        """The model changes, so that every step stores and sends one."""
        return {"model": total.vector} if total else state


class IdleTask(fedkg.Task):
    def read(self, source, options=None, *, strict=True):
        return SimpleNamespace(options=fedkg.ReadOptions())

    def units(self, table, context):
        return fedkg.Units([], lambda number: {})

    def without(self, table, forgotten):
        return table

    def stages(self, settings):
        return [Idle(name="idle", rounds=1000, steps=10, weight=1)]

    def initial_state(self, context, earlier):
        return {"model": torch.zeros(16)}

    def fit(self, table, context, state, previous):
        raise fedkg.FedkgError("the idle task has no personal model")

    def load(self, folder, card):
        raise fedkg.FedkgError("the idle task has no personal model")
