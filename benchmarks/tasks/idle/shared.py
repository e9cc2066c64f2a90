import torch

from fedkg.task.stage import Statistic

SIZE = 16


class SharedTrack:
    def __init__(self, context):
        pass

    def start(self, earlier=None):
        return {"model": torch.zeros(SIZE)}

    def query(self, step, state):
        return Statistic(SIZE)

    def apply_update(self, step, state, total):
        """The model changes, so that every step stores and sends one."""
        return {"model": total.vector} if total else state
