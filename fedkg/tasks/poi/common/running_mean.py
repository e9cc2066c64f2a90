"""The mean of a statistic that every step of a stage releases again."""

import torch

from fedkg.task.stage import COORDINATOR_ONLY, State, Total


def releases_key(values: str) -> str:
    """Where the state counts the releases in this mean."""
    return f"{COORDINATOR_ONLY}{values.partition('.')[0]}.heard"


def running_mean(state: State, total: Total, values: str, deviation: str) -> State:
    """`values` and `deviation` are the keys of the mean, and of the deviation of its noise."""
    count = state.get(releases_key(values), torch.tensor(0.0)) + 1
    return {
        **state,
        releases_key(values): count,
        values: state[values].lerp(total.vector, 1 / count),
        deviation: ((state[deviation] * (count - 1)).square() + total.deviation**2).sqrt() / count,
    }
