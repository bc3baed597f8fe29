"""The operations that a decoder needs, and that every back end provides.

Activations are contiguous tensors of shape [rows, width], one row per token of the step. A back
end may reuse its buffers: a result stays valid until the same method is called again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache_spec import CacheGroup
from baton.kernels.options import Activation, Routing
from baton.kernels.weight import Weight

Matrix = TypeVar("Matrix")
"""A weight and its bias, in whatever layout the back end likes."""

ExpertSet = TypeVar("ExpertSet")
"""The matrices of all experts of a layer."""


@dataclass(frozen=True)
class Batch:
    """The rows of one step, in host memory. A sequence's rows are its newest tokens, in order."""

    tokens: NDArray[np.int32]  # [rows]
    row_starts: NDArray[np.int32]  # [sequences + 1]
    lengths: NDArray[np.int32]  # [sequences], the tokens in each, this step's included
    block_tables: NDArray[np.int32]  # [sequences, width]; entries past a length mean nothing
    logit_rows: NDArray[np.int32]  # the rows whose logits are wanted; may be empty

    def positions(self) -> NDArray[np.int32]:
        if len(self.tokens) == len(self.lengths):  # Most steps have one row for each sequence.
            return self.lengths - np.int32(1)
        offsets = np.repeat(self.lengths - self.row_starts[1:], np.diff(self.row_starts))
        return (np.arange(len(self.tokens)) + offsets).astype(np.int32)


@dataclass(frozen=True)
class StepShape:
    """The largest step there can be, for back ends that set buffers aside."""

    num_rows: int
    num_sequences: int
    table_width: int
    vocab_size: int


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm."""

    weight: Tensor  # float32, on the back end's device
    eps: float


@dataclass(frozen=True, eq=False)
class Heads:
    """One layer's attention. Query head h reads KV head h // (num_heads // num_kv_heads)."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # of the scores
    window: int | None = None  # a token sees this many positions, its own included
    q_norm: Norm | None = None  # applied to each head, before the rotation
    k_norm: Norm | None = None
    sinks: Tensor | None = None  # float32; for each head, one more score whose value is zero


@dataclass(frozen=True)
class Cache:
    """The paged memory of one `CacheGroup`. Each plane is [layers, blocks, block_size, *shape].

    The strides are the back end's choice. A slot that was never written may hold anything, NaN
    included.
    """

    planes: dict[str, Tensor]

    @property
    def keys(self) -> Tensor:
        return self.planes["keys"]

    @property
    def values(self) -> Tensor:
        return self.planes["values"]


@dataclass(frozen=True)
class Plan:
    """A batch on the device, for one cache. A back end adds what it derives once for all layers."""

    cache: Cache
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor


OwnPlan = TypeVar("OwnPlan", bound=Plan)


@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters of a batch, with one entry for each row of logits."""

    temperature: NDArray[np.float32]  # 0 takes the first largest logit; else at least 1e-5
    top_k: NDArray[np.int32]  # 1 to the vocabulary's size
    top_p: NDArray[np.float32]  # above 0, at most 1
    keys: NDArray[np.uint32]  # [rows, 2]; the random numbers depend on nothing else


class Kernels(ABC, Generic[Matrix, ExpertSet, OwnPlan]):
    name: str  # /state shows this name.
    device: torch.device
    dtype: torch.dtype  # of activations
    can_map_weights = False  # from the machine's weight cache
    packs_codes = False  # Otherwise each code of a quantized weight takes a whole byte.
    num_sharing = 1  # the workers that lend each other cores, this one included

    def claim_cores(self, weight: float) -> None:
        """A step begins. It claims shared cores with this weight against the other workers'."""

    def withheld_seconds(self) -> float:
        """The time that other workers have taken since `claim_cores`, in seconds of all cores."""
        return 0.0

    @abstractmethod
    def pack(self, weight: Weight | Tensor, bias: Tensor | None = None) -> Matrix:
        """Copy a weight. A tensor is [outputs, inputs], in bfloat16, float16 or float32."""

    def pack_stacked(self, weights: Sequence[Weight], bias: Tensor | None = None) -> Matrix:
        """One matrix with the outputs of all these weights in turn."""
        return self.pack(Weight.join(weights), bias)

    def pack_gated(
        self, gate: Weight | Tensor, up: Weight | Tensor, bias: Tensor | None = None
    ) -> Matrix:
        """One matrix whose outputs are the gate's and then the up's, as is `bias`."""
        return self.pack_stacked([Weight.of(gate), Weight.of(up)], bias)

    def keep(self, pack: Callable[[], Matrix]) -> Matrix:
        """A matrix of the checkpoint. If the weight cache has it, `pack` is not called."""
        return pack()

    @abstractmethod
    def pack_experts(self, experts: Sequence[tuple[Matrix, Matrix]]) -> ExpertSet:
        """Take over the gated matrix and the down matrix of each expert."""

    def new_cache(self, group: CacheGroup, num_blocks: int, block_size: int) -> Cache:
        slots = (len(group.layers), num_blocks, block_size)
        return Cache(
            {
                p.name: torch.empty(
                    *slots, *p.shape, dtype=getattr(torch, p.dtype), device=self.device
                )
                for p in group.planes
            }
        )

    def bind(
        self, forward: Callable[[list[OwnPlan]], Tensor], caches: list[Cache], largest: StepShape
    ) -> Callable[[Batch], Tensor]:
        """A function that plans a batch and runs `forward` on it, perhaps as a CUDA graph.

        The caller must wait for each step, with `download`, before it starts the next.
        """
        return lambda batch: forward([self.plan(batch, cache) for cache in caches])

    def upload(self, array: NDArray[Any]) -> Tensor:
        """`array` on the device, without waiting for the device."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: list[Tensor]) -> list[Tensor]:
        """Wait for all that this thread has launched, and return `tensors` in host memory."""
        if self.device.type == "cpu":
            return tensors
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        torch.cuda.current_stream(self.device).synchronize()
        return copies

    @abstractmethod
    def plan(self, batch: Batch, cache: Cache) -> OwnPlan: ...

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """The rows of `table` for a plan's tokens."""

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def add_normalize(self, x: Tensor, addend: Tensor, norm: Norm) -> Tensor:
        """Add to `x` in place, and return the norm of the sum."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        """matrix(x). Only a gated matrix takes an activation, which is then applied."""

    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """matrix(x), in float32 whatever the activations' dtype."""

    @abstractmethod
    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Combine the two halves of each row, as `linear` does with an activation."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ids of each row's experts and their float32 weights, both [rows, top_k].

        `bias` is added to the scores for the choice, but not for the weights. The ids are valid
        whatever the logits hold.
        """

    @abstractmethod
    def mix_experts(
        self, x: Tensor, experts: ExpertSet, activation: Activation, ids: Tensor, weights: Tensor
    ) -> Tensor:
        """For each row, the weighted sum of its experts' outputs."""

    def cos_sin(self, angles: Tensor) -> Tensor:
        """Each row's cosines and then its sines, in a new tensor of float32."""
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    @abstractmethod
    def attend(
        self, qkv: Tensor, heads: Heads, rotation: Tensor | None, plan: OwnPlan, layer: int
    ) -> Tensor:
        """Rotate queries and keys, write K and V to the cache, and attend to what it holds.

        A row of `qkv` is the query heads, the key heads and the value heads; it may be overwritten.
        A row of `rotation` is n cosines and n sines, by which elements i and i + n of each head
        turn together. The elements from 2n on stay as they are.
        """

    @abstractmethod
    def sample(self, logits: Tensor, params: SamplingParams) -> Tensor:
        """One token id for each row, or -1 where the row holds NaN or its maximum is infinite.

        With z = (logits - their maximum) / temperature, a token stays if fewer than top_k tokens
        have a larger z, and if those that do make up less than top_p of the probability of the
        tokens that top_k left. The result is the staying token with the largest
        z + `reference.gumbel_noise`, the first among equals.
        """


Backend = Kernels[Any, Any, Any]
"""Any back end. Its callers only pass its matrices and plans back to it."""
