"""One gradient per unit, from Opacus."""

import copy
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedkg.errors import RefusedError
from fedkg.privacy.batching import PaddedBatch
from fedkg.track import Gradient

log = logging.getLogger(__name__)

# Opacus reads only a layer's output gradient, which is what torch warns that the hook will get.
warnings.filterwarnings("ignore", message="Full backward hook is firing")


def trainable(module: nn.Module, *, recurse: bool = True) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters(recurse) if parameter.requires_grad]


def unit_gradients(query: Gradient, batches: Iterable[PaddedBatch]) -> Iterator[tuple[Tensor, Tensor]]:
    """([units, size] gradients, [units] losses) by batch. A unit that cannot be computed is left out."""
    for batch in batches:
        try:
            with _hooked(query.module) as module:
                result = _of_batch(query, module, batch)
        except RefusedError:
            raise
        except Exception:
            if len(batch) == 1:
                log.exception("a unit's gradient could not be computed and counts as zero")
            else:
                yield from unit_gradients(query, batch.singles())
        else:
            yield result


@contextmanager
def _hooked(original: nn.Module) -> Iterator[nn.Module]:
    """A copy with Opacus's hooks, so that nothing of one batch can stay behind for the next."""
    # Opacus's own check lets a BatchNorm without parameters through.
    if any(isinstance(layer, _BatchNorm | nn.modules.dropout._DropoutNd) for layer in original.modules()):
        raise RefusedError("a released model may hold no BatchNorm or Dropout: both tie units together")
    # Tensors that are not parameters are only read, and may be large.
    plain = (value for layer in original.modules() for value in vars(layer).values())
    module = copy.deepcopy(
        original, {id(value): value for value in plain if isinstance(value, Tensor)}
    ).train()
    hooks = GradSampleModule(module, loss_reduction="sum")
    try:
        yield module
    finally:
        # They form a cycle with the copy, which would keep its tensors until the next full collection.
        hooks.remove_hooks()


def _of_batch(query: Gradient, module: nn.Module, batch: PaddedBatch) -> tuple[Tensor, Tensor]:
    losses = query.loss(module, batch)
    if losses.shape != (len(batch),):
        raise RefusedError(f"a loss must have one value per unit, not the shape {list(losses.shape)}")
    # One parameter of each layer makes its hook fire. Asking for the rest would only repeat Opacus's work.
    layers = filter(None, (trainable(layer, recurse=False) for layer in module.modules()))
    losses.sum().backward(inputs=[min(parameters, key=torch.numel) for parameters in layers])
    return torch.cat([_take_samples(p, len(batch)) for p in trainable(module)], dim=1), losses.detach()


def _take_samples(parameter: nn.Parameter, units: int) -> Tensor:
    opacus_notes = vars(parameter)
    samples = opacus_notes["grad_sample"]
    if opacus_notes["_forward_counter"]:
        raise RefusedError("a released model ran a layer whose output does not reach the loss")
    if samples is None:
        if parameter.grad is not None:
            raise RefusedError("a released model uses a parameter outside its layer, unseen by Opacus")
        return torch.zeros(units, parameter.numel())
    if not isinstance(samples, Tensor) or len(samples) != units:
        raise RefusedError("every layer of a released model must see the unit on axis 0")
    return samples.reshape(units, -1)
