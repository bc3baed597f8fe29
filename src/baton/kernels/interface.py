"""The operations that a decoder needs, and that every back end provides.

Activations are contiguous tensors of shape [rows, width], one row per token of the step. A back
end may reuse its buffers: a result stays valid until the same method is called again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Matrix = TypeVar("Matrix")
"""A weight and its bias, in whatever layout the back end likes."""

Plan = TypeVar("Plan")
"""Whatever the back end derives from a batch once, for all layers."""


@dataclass(frozen=True)
class Batch:
    """The rows of one step, in host memory. A sequence's rows are its newest tokens, in order."""

    tokens: NDArray[np.int32]  # [rows]
    row_starts: NDArray[np.int32]  # [sequences + 1]
    lengths: NDArray[np.int32]  # [sequences], the tokens in each, this step's included
    block_tables: NDArray[np.int32]  # [sequences, width]; entries past a length mean nothing
    logit_rows: NDArray[np.int32]  # the rows whose logits are wanted; may be empty

    def positions(self) -> NDArray[np.int32]:
        offsets = np.repeat(self.lengths - self.row_starts[1:], np.diff(self.row_starts))
        return (np.arange(len(self.tokens)) + offsets).astype(np.int32)


@dataclass(frozen=True)
class StepShape:
    """The largest step there can be, for back ends that set buffers aside."""

    num_rows: int
    num_sequences: int
    table_width: int
    vocab_size: int


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor  # on the back end's device, in its activation dtype
    eps: float


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Query head h reads KV head h // (num_heads // num_kv_heads)."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None  # a token sees this many positions, its own included
    q_norm: Norm | None  # applied to each head, before the rotation
    k_norm: Norm | None


@dataclass(frozen=True)
class Cache:
    """Paged KV, each half of shape [layers, blocks, block_size, kv_heads, head_dim].

    The strides are the back end's choice. A slot that was never written may hold anything, NaN
    included.
    """

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Draws:
    """How to sample each row of logits."""

    temperature: NDArray[np.float32]  # 0 takes the first largest logit; else at least 1e-5
    top_k: NDArray[np.int32]  # 1 to the vocabulary's size
    top_p: NDArray[np.float32]  # above 0, at most 1
    keys: NDArray[np.uint32]  # [rows, 2], all the randomness there is


class Kernels(ABC, Generic[Matrix, Plan]):
    name: str  # as /state shows it
    device: torch.device
    dtype: torch.dtype  # of activations

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Take over a weight of shape [outputs, inputs], in bfloat16, float16 or float32."""

    def pack_gated(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> Matrix:
        """Take over the two weights of `norm_gated`. `bias` is the gate's, then the other's."""
        return self.pack(torch.cat([gate, up]), bias)

    def new_cache(self, shape: tuple[int, int, int, int, int], dtype: torch.dtype) -> Cache:
        keys = torch.empty(shape, dtype=dtype, device=self.device)
        return Cache(keys, torch.empty_like(keys))

    def bind(
        self,
        forward: Callable[[Plan], Tensor],
        cache: Cache,
        frequencies: Tensor,
        largest: StepShape,
    ) -> Callable[[Batch], Tensor]:
        """A function that plans a batch and runs `forward` on it, or replays a record of that.

        Wait for one step, with `download`, before starting the next.
        """
        return lambda batch: forward(self.plan(batch, cache, frequencies))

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
    def plan(self, batch: Batch, cache: Cache, frequencies: Tensor) -> Plan:
        """Prepare a step.

        `frequencies` (float32, on the device) holds head_dim / 2 values. Elements i and
        i + head_dim / 2 of a head turn together, by the float32 product position * frequencies[i].
        """

    @abstractmethod
    def embed(self, table: Matrix, plan: Plan) -> Tensor:
        """The rows of `table` for the step's tokens."""

    @abstractmethod
    def norm_linear(self, x: Tensor, norm: Norm, matrix: Matrix) -> Tensor:
        """matrix(norm(x))"""

    @abstractmethod
    def norm_gated(
        self, x: Tensor, norm: Norm, matrix: Matrix, extra: Tensor | None = None
    ) -> Tensor:
        """silu(gate(norm(x))) * up(norm(x)). A row of `extra` adds to [gate | up] first."""

    @abstractmethod
    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> None:
        """residual += matrix(x)"""

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, layer: int, plan: Plan) -> Tensor:
        """Rotate queries and keys, write K and V to the cache, and attend to what it holds.

        A row of `qkv` is the query heads, the key heads and the value heads; it may be overwritten.
        """

    @abstractmethod
    def logits(self, x: Tensor, norm: Norm, head: Matrix, plan: Plan) -> Tensor:
        """head(norm(x)) for the batch's logit rows, in float32."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """One token id for each row, or -1 where the row holds NaN or its maximum is infinite.

        With z = (logits - their maximum) / temperature, a token stays if fewer than top_k tokens
        have a larger z, and if those that do make up less than top_p of the probability of the
        tokens that top_k left. The result is the staying token with the largest
        z + `reference.gumbel_noise`, the first among equals.
        """
