"""What a task's shared track and the engine hand to each other.

The shared track sees one unit's rows and the public state, and nothing else. The engine does the
rest of a release: batching, Opacus, clipping, noise and masks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fedkg.engine.plan import Step
from fedkg.task.units import Unit

State: TypeAlias = Mapping[str, Tensor]
"""Everything that a job has learnt, all of it public. Tensors are replaced, never changed in place.

The first part of a dotted name says what is sent together, so keep large tensors that rarely change
under a name of their own. Names under `coordinator.` never go to a silo. All others keep the shape and
type that `start` gave them, and stay finite.
"""

COORDINATOR_ONLY = "coordinator."
READING = "coordinator.reading."
"""A scalar kept under this prefix, such as the GKD loss, is shown on the dashboard and in the report."""

Inputs: TypeAlias = Mapping[str, NDArray[Any]]


class Batch(Protocol):
    """The inputs of some units that have the same shapes, with the unit on axis 0. It may be on a GPU."""

    def __getitem__(self, name: str) -> Tensor: ...

    def __len__(self) -> int: ...

    def uniform(self, count: int) -> Tensor:
        """[units, count] fresh draws from [0, 1), keyed by each unit's id and the step."""


@dataclass(frozen=True, kw_only=True)
class _Asking:
    portion: float = 1.0
    """Each unit takes part in the stage with this chance, by a lot of its own. It saves time, not budget."""


@dataclass(frozen=True)
class Gradient(_Asking):
    """Asks for the sum of the units' clipped gradients of `loss` in the module's trainable parameters."""

    module: nn.Module
    """Every layer that has trainable parameters must see the unit on axis 0."""
    loss: Callable[[Any, Batch], Tensor]
    """(module, batch) -> one loss per unit, of shape [units]. It reads no tensor but theirs."""
    largest_loss: float
    """A unit's loss is cut to [0, largest_loss] for the dashboard. Its gradient is not affected."""


@dataclass(frozen=True)
class Statistic(_Asking):
    """Asks for the sum of the units' clipped sparse vectors, which `encode` gives as `index` and `value`."""

    size: int


Query: TypeAlias = Gradient | Statistic


@dataclass(frozen=True)
class Total:
    """One step's noised sum over all silos."""

    vector: Tensor
    """A statistic, or a gradient flattened in the order of the module's trainable parameters."""
    deviation: float
    """The standard deviation of the noise in each element of `vector`."""
    units: float
    """Noised like the rest, so it may be far off or negative. So may the next two."""
    loss: float
    """The sum of the units' losses."""
    clipped: float
    """How many units were clipped."""


class SharedTrack(Protocol):
    """Built from the job's settings, its public data and its seed. Keeps nothing of any unit."""

    def start(self, earlier: State | None = None) -> State:
        """The first state. `earlier` is the last state of a job with the same task and public data."""

    def encode(self, step: Step, state: State, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        """One unit's inputs, or None if it has nothing to add. `rng` is this unit's own.

        The engine reuses the result for the rest of the stage, so read no state that the stage changes.
        For a gradient, `fedkg.task.padding` gives units few enough shapes to be batched.
        """

    def query(self, step: Step, state: State) -> Query: ...

    def apply_update(self, step: Step, state: State, total: Total | None) -> State:
        """The next state, at the coordinator. `total` is None when the step was lost."""
