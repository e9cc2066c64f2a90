"""A stage of the shared track, and what it and the engine hand to each other.

A stage sees one unit's rows and the public state, and nothing else. The engine does the rest of a
release: sampling, batching, per-unit gradients, clipping, noise and masks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias

from typing_extensions import TypeVar

from fedkg.task.context import Context

if TYPE_CHECKING:  # Commands that only describe a job need neither library.
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from fedkg.task.units import Unit

State: TypeAlias = Mapping[str, "Tensor"]
"""Everything that a job has learnt, all of it public. Tensors are replaced, never changed in place.

The first part of a dotted name says what is sent together, so keep large tensors that rarely change
under a name of their own. Names under `coordinator.` never go to a silo. All others keep the shape and
type that `Task.initial_state` gave them, and are held within `Task.state_bounds`.
"""

COORDINATOR_ONLY = "coordinator."
METRIC = "coordinator.reading."
"""A scalar kept under this prefix, such as the GKD loss, is shown on the dashboard and in the report."""

METER_WEIGHT = 0.15
"""The weight of `Total.units`, `loss` and `clipped` in a release, relative to the stage's clip.

Their noise is larger by its inverse. Together they add 3% to the vector's noise.
"""

Inputs: TypeAlias = Mapping[str, "NDArray[Any]"]
Prepared = TypeVar("Prepared", default=Any)


class Batch(Protocol):
    """The inputs of some units that have the same shapes, with the unit on axis 0. It may be on a GPU."""

    def __getitem__(self, name: str) -> Tensor: ...

    def __len__(self) -> int: ...

    def uniform(self, count: int) -> Tensor:
        """[units, count] fresh draws from [0, 1), from each unit's secret key and the step."""


@dataclass(frozen=True)
class Gradient:
    """Asks for the sum of the units' clipped gradients of `loss` in the module's trainable parameters."""

    module: nn.Module
    """Frozen parameters get no gradient and no noise. Dropout draws from each unit's key."""
    loss: Callable[[Any, Batch], Tensor]
    """(module, batch) -> one loss per unit, of shape [units]. It reads no tensor but theirs."""
    max_loss: float
    """A unit's loss is cut to [0, max_loss] for the dashboard. Its gradient is not affected."""
    hooks: bool = False
    """Use Opacus's hooks in place of `torch.func.vmap`. The loss then gets many units at once, so every layer
    must keep them on axis 0 and apart, use its weights only in its own `forward`, and have no dropout.
    """


@dataclass(frozen=True)
class Statistic:
    """Asks for the sum of the units' clipped sparse vectors, which `encode` gives as `index` and `value`."""

    size: int


@dataclass(frozen=True)
class SparseGradient:
    """Asks for the sum of the units' clipped gradients, from a formula. It suits a model in which a unit
    touches few of many weights, and runs on the CPU.
    """

    size: int
    gradient: Callable[[Batch], tuple[Tensor, Tensor, Tensor]]
    """batch -> [units, k] indices, which may repeat, their values, and [units] losses. It must keep the
    units apart on axis 0.
    """
    max_loss: float


Query: TypeAlias = Gradient | SparseGradient | Statistic
"""What a step sums over the units: a query in the sense of differential privacy."""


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
    members: int = 0
    """How many silos were summed."""
    cohort: str = ""
    """The same text in all the steps that summed the same silos."""


@dataclass(frozen=True, kw_only=True)
class Stage(ABC, Generic[Prepared]):
    """In a silo, `prepare` and `sample_rate` run once, then `encode` for each unit and `query` at each
    step. The coordinator runs `apply_update` on each step's total.
    """

    name: str
    rounds: int
    steps: int
    """Steps in each round. A step is one release by every member of the cohort."""
    weight: float
    """The stage's share of the job's privacy budget (mu²), relative to the other stages."""
    clip: float = 1.0
    """The largest L2 norm of one unit's gradient or statistic."""
    personalise: bool = False
    """Silos refit their personal models after each round. They always do after the job's last step."""

    @property
    def total_steps(self) -> int:
        return self.rounds * self.steps

    def prepare(self, context: Context, state: State) -> Prepared:
        """All that `encode` needs, derived before any unit is read. The engine makes it immutable.

        Return arrays, scalars, tuples, mappings and frozen dataclasses of these.
        """
        return None  # type: ignore[return-value]

    def sample_rate(self, context: Context, state: State) -> float:
        """The probability that a unit takes part in the stage. Sampling saves time, not budget."""
        return 1.0

    @staticmethod
    @abstractmethod
    def encode(prepared: Prepared, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        """One unit's inputs for the whole stage, or None if it has nothing to add. `rng` is its own.

        For a gradient, `fedkg.task.padding` gives units few enough shapes to be batched.
        """

    @abstractmethod
    def query(self, context: Context, state: State) -> Query: ...

    @abstractmethod
    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        """The next state. `total` is None when the step was lost."""


@dataclass(frozen=True, kw_only=True)
class Step:
    index: int
    """The step's number in the whole plan, from 0."""
    stage: Stage
    round: int
    position: int
    """The step's number in its round, from 0."""
    group: int
    """The group of units that this step reads. Unless a job asks for several, all are in group 0."""
    share: float
    """The fraction of the job's mu² that this step costs the units in its group."""

    @property
    def in_stage(self) -> int:
        """How many steps of this stage came before."""
        return self.round * self.stage.steps + self.position

    @property
    def progress(self) -> float:
        """The fraction of the stage that came before, from 0 to below 1."""
        return self.in_stage / self.stage.total_steps

    @property
    def ends_round(self) -> bool:
        return self.position == self.stage.steps - 1

    @property
    def ends_stage(self) -> bool:
        return self.ends_round and self.round == self.stage.rounds - 1
