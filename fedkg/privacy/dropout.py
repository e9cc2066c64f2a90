"""Dropout whose masks come from a unit's own key and the step, and never from torch's generator.

torch's generator is one stream for the whole process, so a unit's mask would depend on how many units, and
how much of the personal track, had drawn before it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

_SPATIAL_AXES = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}


class KeyedDropout(TorchFunctionMode):
    """Takes the place of dropout in any module, attention included. `uniform(count)` gives a unit's draws."""

    def __init__(self, uniform: Callable[[int], Tensor]) -> None:
        super().__init__()
        self._uniform = uniform

    def _replacement(self, func: Any) -> Any:
        """Bound anew: keeping the methods would keep a step's weights until the next collection."""
        if func in _SPATIAL_AXES:
            return partial(self._dropout, _SPATIAL_AXES[func])
        return self._attention if func is functional.scaled_dot_product_attention else func

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            # torch leaves a mode while it handles a call, and this call has dropout inside.
            with self:
                return redispatch_function(func, types, args, kwargs)
        return self._replacement(func)(*args, **kwargs or {})

    def _dropout(
        self, spatial_axes: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        """The last `spatial_axes` share one draw, so that whole channels are dropped."""
        if not training or p == 0:
            return input
        shape = (*input.shape[: input.dim() - spatial_axes], *[1] * spatial_axes)
        kept = self._uniform(math.prod(shape)).reshape(shape) >= p
        mask = kept.to(input.dtype) * (1 / (1 - p) if p < 1 else 0)
        return input.mul_(mask) if inplace else input * mask

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Scaled dot-product attention, written out because the fused kernels draw their own masks."""
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is None:
            return self._dropout(0, scores.softmax(-1), dropout_p) @ value
        boolean = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if boolean else scores + attn_mask
        # As in torch, a query that may attend to nothing gives zeros. Padding rows are such queries.
        empty = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return self._dropout(0, weights, dropout_p) @ value
