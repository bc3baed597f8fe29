"""Gives the parts of one rank their tensors."""

from collections.abc import Callable
from copy import copy
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from baton.kernels.interface import Backend, Norm
from baton.kernels.steps import Entries, EntryPlan
from baton.kernels.weight import Weight
from baton.model.adapters import Factors
from baton.model.parts.forward import Forward
from baton.model.parts.rotary import Rotary
from baton.model.rope import Rope
from baton.model.shards import Shard
from baton.model.spec import ModelSpec, layer_prefix
from baton.model.tensor_specs import NormSpec

ReadWeight = Callable[..., Weight]
"""Decodes a matrix, which takes time. For a stack of matrices, it takes the index of one."""


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...

    def take_weight(self, name: str, *shape: int, is_transposed: bool = False) -> ReadWeight: ...


class Adaptable(Protocol):
    def put_adapter(self, slot: int, factors: Factors) -> None: ...


class Loader:
    def __init__(
        self,
        spec: ModelSpec,
        kernels: Backend,
        tensors: TensorSource,
        dtype: torch.dtype,
        shard: Shard,
    ) -> None:
        self.kernels = kernels
        self.dtype = dtype  # of the dense matrices
        self.shard = shard
        self.max_positions, self.vocab_size = spec.max_positions, spec.vocab_size
        self.prefix = ""  # before each name
        self.layer = 0
        self.cache = shard.cache(spec, "float32")  # Its groups are the same for every dtype.
        self.linears: list[Adaptable] = []  # all that this rank's parts have loaded
        self.expert_shares: dict[int, Any] = {}  # likewise, by layer
        self._spec = spec
        self._tensors = tensors
        self._rotaries: dict[Rope, Rotary] = {}

    def for_layer(self, index: int) -> "Loader":
        loader = copy(self)
        loader.prefix, loader.layer = layer_prefix(index), index
        return loader

    def has(self, name: str) -> bool:
        return self.prefix + name in self._tensors

    def take(self, name: str, *shape: int) -> Tensor:
        return self._tensors.take(self.prefix + name, *shape)

    def weight(self, name: str, *shape: int, is_transposed: bool = False) -> ReadWeight:
        """`shape` ends with the outputs and the inputs, even if the file has them transposed."""
        read = self._tensors.take_weight(self.prefix + name, *shape, is_transposed=is_transposed)

        def read_in_dtype(*index: int) -> Weight:
            weight = read(*index)
            return Weight.of(weight.codes.to(self.dtype)) if weight.is_dense else weight

        return read_in_dtype

    def vector(self, name: str, size: int) -> Tensor:
        """A whole vector, in float32 on the device."""
        return self.take(name, size).to(self.kernels.device, torch.float32, copy=True)

    def own_vector(self, name: str, size: int) -> Tensor:
        """This tensor shard's part of a vector."""
        return self.shard.cut(self.vector(name, size), 0).clone()

    def norm(self, spec: NormSpec) -> Norm:
        if spec.name is None:
            return Norm(torch.ones(spec.width, device=self.kernels.device), spec.eps)
        gain = self.vector(f"{spec.name}.weight", spec.width) + spec.offset
        return Norm(gain * spec.factor, spec.eps)

    def any_norm(self, spec: NormSpec | None) -> Norm | None:
        return self.norm(spec) if spec else None

    def table(self, name: str, width: int | None = None, num_rows: int | None = None) -> Any:
        shape = num_rows or self._spec.vocab_size, width or self._spec.hidden_size
        read = self.weight(f"{name}.weight", *shape)
        return self.kernels.keep(lambda: self.kernels.pack(read()))

    def entries(self, plane: str, width: int, ratio: int = 1) -> Callable[[Forward], Entries]:
        """Finds one of this layer's planes for sparse attention in a pass."""
        group, layer = self.cache.locate(self.layer, plane)
        return lambda forward: Entries(cast(EntryPlan, forward.plans[group]), layer, width, ratio)

    def rotary(self, rope: Rope) -> Rotary:
        """Layers with equal options share a `Rotary`, so a pass computes its angles only once."""
        if rope not in self._rotaries:
            self._rotaries[rope] = Rotary(rope, self.kernels)
        return self._rotaries[rope]
