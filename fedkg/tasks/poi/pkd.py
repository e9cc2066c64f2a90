"""Trains the personal network: from the shared model, under the silo's own model as teacher (PKD)."""

import torch

from fedkg.tasks.poi.examples import Examples
from fedkg.tasks.poi.lessons import Lessons
from fedkg.tasks.poi.ranker import PersonalRanker
from fedkg.tasks.poi.scorer import Scorer, surprise


def train(lessons, shared, teacher, synthetic, settings, seed):
    ranker = PersonalRanker(shared, 0.75 * (shared is not None), seed)
    data = lessons.training
    if data is None:
        return ranker, {}
    base = ranker.base(data)
    draws = torch.Generator().manual_seed(seed)
    steps = max(60, 4 * len(data) // 256)
    optimiser = torch.optim.Adam(ranker.own.parameters(), 0.01, fused=True)
    for step in range(steps):
        rows = torch.randint(len(data), (256,), generator=draws)
        optimiser.param_groups[0]["lr"] = 0.01 * min(1, 1.5 * (1 - step / steps))
        optimiser.zero_grad()
        batch = data[rows]
        loss = surprise(base[rows] + ranker.own(batch), batch.label).mean()
        loss.backward()
        optimiser.step()
    return ranker, {"pkd_loss": loss.item()}
