"""The range of each tensor that silos receive. The coordinator clamps to it, and a silo refuses the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fedkg.errors import RefusedError
from fedkg.task.stage import COORDINATOR_ONLY, State

DEFAULT_RANGE = (-1e3, 1e3)


@dataclass(frozen=True)
class Bounds:
    declared: Mapping[str, tuple[float, float]]

    def of(self, name: str) -> tuple[float, float]:
        return self.declared.get(name, DEFAULT_RANGE)

    def clamp(self, state: State, *, unless_in: State) -> State:
        """Tensors within their range stay the same objects, so that they are not sent again."""
        changed = {name: tensor for name, tensor in state.items() if tensor is not unless_in.get(name)}
        outside = (name for name, tensor in changed.items() if not self._holds(name, tensor))
        return {**state, **{name: state[name].nan_to_num().clamp(*self.of(name)) for name in outside}}

    def check(self, state: State, *, unless_in: State) -> None:
        for name, tensor in state.items():
            if tensor is not unless_in.get(name) and not self._holds(name, tensor):
                raise RefusedError(f"the model's {name} is not finite or not within {self.of(name)}")

    def _holds(self, name: str, tensor: Tensor) -> bool:
        low, high = self.of(name)
        return name.startswith(COORDINATOR_ONLY) or bool(((low <= tensor) & (tensor <= high)).all())
