"""A task that learns nothing, so that a step takes only the engine's own time."""

import os
from types import SimpleNamespace

import numpy as np
import torch

import fedkg


class Idle(fedkg.Stage):
    @staticmethod
    def encode(prepared, unit, rng):
        return {"index": np.zeros(1, int), "value": np.ones(1)}

    def query(self, context, state):
        return fedkg.Statistic(len(state["model"]))

    def apply_update(self, context, step, state, total):
        """The model changes, so that every step stores and sends one."""
        return {"model": total.vector} if total else state


class IdleTask(fedkg.Task):
    def read(self, source, options=None, *, strict=True):
        return SimpleNamespace(options=fedkg.ReadOptions(), ids=["one", "two"])

    def units(self, table, context):
        return fedkg.Units(table.ids, lambda number: {})

    def without(self, table, forgotten):
        return SimpleNamespace(options=table.options, ids=[each for each in table.ids if not forgotten(each)])

    def write_demo_data(self, folder):
        (folder / "silos").mkdir(parents=True)
        (folder / "silos/unread.csv").touch()
        return {}

    def stages(self, settings):
        return [Idle(name="idle", rounds=1000, steps=10, weight=1)]

    def initial_state(self, context, earlier):
        return {"model": torch.zeros(int(os.environ.get("IDLE_VALUES", 16)))}

    def fit(self, table, context, state, previous):
        raise fedkg.FedkgError("the idle task has no personal model")

    def load(self, folder, card):
        raise fedkg.FedkgError("the idle task has no personal model")
