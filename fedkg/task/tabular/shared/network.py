"""A task's own `torch.nn.Module` as the shared model, trained by Adam on released gradients."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor, nn

from fedkg.errors import InputError
from fedkg.task.context import Context
from fedkg.task.optimisers import adam_step, weights_of, with_weights
from fedkg.task.padding import bucket_length, padded
from fedkg.task.registry import get_task
from fedkg.task.stage import Batch, Gradient, Inputs, Stage, State, Step, Total
from fedkg.task.tabular.columns import Declaration, TrainingSettings
from fedkg.task.tabular.common.objectives import Array
from fedkg.task.tabular.common.scales import Scales
from fedkg.task.tabular.common.shared_model import HasFeatures, features_of, is_held_out
from fedkg.task.units import Rows, Unit

NETWORK = "network"
_STEPS_PER_ROUND = 10
# Tuned. A unit keeps a sample of its rows for the stage.
_ROWS_KEPT = 16
_MAX_LOSS = 4.0
_INFERENCE_ROWS = 4096
_LOCAL_BATCH, _LOCAL_RATE = 64, 0.01


class NetworkTask(HasFeatures, Protocol):
    name: str

    def model(self, inputs: int) -> nn.Module: ...

    def loss(self, output: Tensor, target: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Network:
    task_name: str
    declaration: Declaration

    @property
    def task(self) -> NetworkTask:
        return cast(NetworkTask, get_task(self.task_name))

    def stage(self, settings: TrainingSettings, weight: float) -> Stage:
        steps = settings.steps or _STEPS_PER_ROUND
        return NetworkTraining(name="model", rounds=settings.rounds, steps=steps, weight=weight, network=self)

    def first_weights(self, seed: int, earlier: State | None = None) -> State:
        return weights_of(self.module(earlier, seed) if earlier else _untrained(self, seed), NETWORK)

    def module(self, state: Mapping[str, Any], seed: int) -> nn.Module:
        """Frozen parameters are not in the state: each side gets them from the task's `model`."""
        weights = {name: torch.as_tensor(each) for name, each in state.items() if name.startswith(NETWORK)}
        return with_weights(copy.deepcopy(_untrained(self, seed)), weights, NETWORK)

    @torch.no_grad()
    def scores(self, state: Mapping[str, Any], seed: int, rows: Rows) -> Array:
        module, encoder = self.module(state, seed).eval(), _Encoder.of(self, state)
        scores = np.zeros((len(rows["numbers"]), self.declaration.outputs))
        for start in range(0, len(scores), _INFERENCE_ROWS):
            span = slice(start, start + _INFERENCE_ROWS)
            inputs = torch.from_numpy(encoder.inputs({name: each[span] for name, each in rows.items()}))
            scores[span] = module(inputs).reshape(len(inputs), -1).numpy()
        return scores

    def own_influence(self, state: State, rows: Rows, unit: Array) -> None:
        return None

    def train_locally(self, state: State, seed: int, rows: Rows) -> State:
        """An epoch of Adam."""
        module, encoder = self.module(state, seed).train(), _Encoder.of(self, state)
        optimiser = torch.optim.Adam(module.parameters(), _LOCAL_RATE)
        inputs, target = torch.from_numpy(encoder.inputs(rows)), torch.from_numpy(encoder.target(rows))
        order = torch.randperm(len(target), generator=torch.Generator().manual_seed(seed))
        for batch in order.split(_LOCAL_BATCH) if len(order) else ():
            optimiser.zero_grad()
            self.task.loss(module(inputs[batch]), target[batch]).mean().backward()
            optimiser.step()
        return weights_of(module, NETWORK)


@lru_cache(maxsize=4)
def _untrained(network: Network, seed: int) -> nn.Module:
    """Built once, since it may load pretrained layers. It is tried on blank rows for its shapes."""
    task, declaration = network.task, network.declaration
    width = 3 * len(declaration.numbers) + sum(column.categories for column in declaration.texts)
    width += sum(column.features or 0 for column in declaration.featured)
    rows, outputs = 3, declaration.outputs
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = task.model(width)
    with torch.no_grad():
        output = copy.deepcopy(module).eval()(torch.zeros(rows, width))
    if output.shape != (rows, outputs) and (output.shape, outputs) != ((rows,), 1):
        raise InputError(
            f"the model of the task {task.name} gives the shape {list(output.shape)} for {rows} rows; "
            f"{declaration.objective} needs {[rows, outputs]}"
        )
    target = torch.zeros(rows, dtype=torch.long if declaration.objective == "multiclass" else torch.float32)
    if (shape := task.loss(output, target).shape) != (rows,):
        raise InputError(
            f"the loss of the task {task.name} gives the shape {list(shape)} for {rows} rows; "
            'it needs one value a row, as with reduction="none"'
        )
    if not weights_of(module, NETWORK):
        raise InputError(f"the model of the task {task.name} has no trainable parameters")
    return module


@dataclass(frozen=True)
class _Encoder:
    network: Network
    scales: Scales
    starts: Array
    """Of each text column's indicators, then their end."""

    @classmethod
    def of(cls, network: Network, state: Mapping[str, Any]) -> "_Encoder":
        scales, sizes = Scales.from_state(state), [each.categories for each in network.declaration.texts]
        return cls(network, scales, np.cumsum([0, *sizes]))

    def inputs(self, rows: Rows) -> Array:
        """[rows, inputs]: the numbers standardised, their bins from -1 to 1, which of them are blank, an
        indicator for each category, and the task's own features.
        """
        bins = self.scales.bins(rows["numbers"])
        ranks = np.where(bins, (2 * bins - 1) / self.scales.bin_counts - 1, 0)
        indicators = np.zeros((len(bins), self.starts[-1]), np.float32)
        indicators[np.arange(len(bins))[:, None], self.starts[:-1] + rows["categories"]] = 1
        parts = self.scales.standardised(rows["numbers"]), ranks, bins == 0, indicators, rows["features"]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def target(self, rows: Rows) -> Array:
        objective, target = self.network.declaration.objective, rows["target"]
        if objective == "regression":
            target = self.scales.standardised_target(target)
        return target.astype(np.int64 if objective == "multiclass" else np.float32)


@dataclass(frozen=True, kw_only=True)
class NetworkTraining(Stage[_Encoder]):
    network: Network

    def prepare(self, context: Context, state: State) -> _Encoder:
        # An encoder that loads when it is first used does so now, and not at some unit's turn.
        declaration = self.network.declaration
        features_of(self.network.task, declaration, np.full((1, len(declaration.featured)), "", object))
        return _Encoder.of(self.network, state)

    @staticmethod
    def encode(encoder: _Encoder, unit: Unit, rng: np.random.Generator) -> Inputs | None:
        rows, count = dict(unit.rows), min(len(unit.rows["target"]), _ROWS_KEPT)
        if not count or is_held_out(unit.id):
            return None
        if count > 1:
            kept = rng.permutation(len(rows["target"]))[:count]
            rows = {name: column[kept] for name, column in rows.items()}
        rows["features"] = features_of(encoder.network.task, encoder.network.declaration, rows["texts"])
        length = bucket_length(count, _ROWS_KEPT)
        inputs, target = padded(encoder.inputs(rows), length), padded(encoder.target(rows), length)
        return {"inputs": inputs, "target": target, "count": np.array([count])}

    def query(self, context: Context, state: State) -> Gradient:
        module = self.network.module(state, context.seed)
        return Gradient(module, partial(_unit_losses, self.network.task), max_loss=_MAX_LOSS)

    def apply_update(self, context: Context, step: Step, state: State, total: Total | None) -> State:
        if total is None:
            return state
        rate = context.settings.learning_rate * (1 - step.progress)
        return adam_step(state, NETWORK, _untrained(self.network, context.seed), total.vector, rate=rate)


def _unit_losses(task: NetworkTask, module: nn.Module, batch: Batch) -> Tensor:
    """The mean loss of each unit's rows, which repeat from a random start in place of the padding.

    A single row is given twice, so that `.squeeze()` works.
    """
    inputs, target, count = batch["inputs"], batch["target"], batch["count"]
    offsets = torch.arange(max(inputs.shape[1], 2), device=count.device)
    units = torch.arange(len(batch), device=count.device)[:, None]
    chosen = units, ((batch.uniform(1) * count).long() + offsets) % count
    losses = task.loss(module(inputs[chosen].flatten(0, 1)), target[chosen].flatten())
    return losses.view(len(batch), len(offsets)).mean(1)
