"""A job's state as it is stored and sent: safetensors parts, each known by its digest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from fedkg.errors import RefusedError
from fedkg.task.stage import COORDINATOR_ONLY, State
from fedkg_crypto.hashing import framed, sha256


@dataclass(frozen=True)
class Part:
    tensors: Mapping[str, Tensor]
    data: bytes
    digest: bytes

    @classmethod
    def pack(cls, tensors: Mapping[str, Tensor]) -> Self:
        # safetensors refuses tensors that share memory.
        data = safetensors.torch.save({name: t.detach().contiguous().clone() for name, t in tensors.items()})
        return cls(tensors, data, sha256(data))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            return cls(safetensors.torch.load(data), data, sha256(data))
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise RefusedError(f"a part of the model cannot be read: {error}") from None

    @property
    def layout(self) -> dict[str, object]:
        return {name: (tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()}

    def holds(self, tensors: Mapping[str, Tensor]) -> bool:
        return tensors.keys() == self.tensors.keys() and all(t is self.tensors[n] for n, t in tensors.items())


def _part_name(tensor_name: str) -> str:
    depth = 2 if tensor_name.startswith(COORDINATOR_ONLY) else 1
    return ".".join(tensor_name.split(".")[:depth])


@dataclass(frozen=True)
class Snapshot:
    parts: Mapping[str, Part] = field(default_factory=dict)

    def followed_by(self, state: State) -> "Snapshot":
        """Packs only the parts in which a tensor was replaced."""
        grouped: dict[str, dict[str, Tensor]] = {}
        for name in sorted(state):
            grouped.setdefault(_part_name(name), {})[name] = state[name]
        return Snapshot(
            {
                name: part if (part := self.parts.get(name)) and part.holds(tensors) else Part.pack(tensors)
                for name, tensors in grouped.items()
            }
        )

    def updated(self, digests: Mapping[str, bytes], fetch: Callable[[bytes, int], bytes]) -> "Snapshot":
        """The snapshot with these parts, which must have the shapes of this one's.

        `fetch(digest, length)` is called for the parts that differ.
        """
        if digests.keys() != self.parts.keys():
            raise RefusedError("the model does not have the parts that the job calls for")
        parts = dict(self.parts)
        for name, old in self.parts.items():
            if digests[name] != old.digest:
                parts[name] = new = Part.unpack(fetch(digests[name], len(old.data)))
                if new.layout != old.layout:
                    raise RefusedError(f"the model's {name} does not have the shape that the job calls for")
        return Snapshot(parts)

    @cached_property
    def state(self) -> State:
        return {name: tensor for part in self.parts.values() for name, tensor in part.tensors.items()}

    @cached_property
    def for_silos(self) -> "Snapshot":
        return Snapshot({n: part for n, part in self.parts.items() if not n.startswith(COORDINATOR_ONLY)})

    @cached_property
    def digest(self) -> bytes:
        return sha256(
            framed(*(framed(name.encode(), self.parts[name].digest) for name in sorted(self.parts)))
        )
