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
from baton.kernels.steps import (
    Batch,
    Cache,
    Entries,
    EntryPlan,
    Graph,
    Outputs,
    PassPlan,
    Plan,
    StatePlan,
    StepShape,
)
from baton.kernels.weight import Weight

Matrix = TypeVar("Matrix")
"""A weight and its bias, in whatever layout the back end likes."""

ExpertSet = TypeVar("ExpertSet")
"""The matrices of all experts of a layer."""

OwnPlan = TypeVar("OwnPlan", bound=Plan)

HEAD_ALIGNMENT = 32
"""In `linear_by_head`, the outputs of each head are a multiple of this."""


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
    writes: bool = True  # Otherwise it only reads the KV that an earlier layer has written.
    soft_cap: float | None = None  # The scaled scores become cap * tanh(scores / cap).


@dataclass(frozen=True, eq=False)
class Convolution:
    """For each channel, a weighted sum of its newest inputs. Its tensors are float32.

    Its state is the inputs before the newest, as [channel, tap].
    """

    weight: Tensor  # [taps, channels], the oldest input first
    bias: Tensor
    has_silu: bool  # on its output
    offset: int  # the byte at which it begins in the recurrent state


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence:
    """Linear attention, in which each head has a state S of [key_dim, value_dim] in float32.

    With step = softplus(a + step_bias), clipped to `step_limits`, each token does this:

        S = exp(-rate * step) * S
        Mamba 2:        S += outer(k, step * v)                    y = q @ S + skip * v
        the delta rule: S += outer(k, sigmoid(b) * (v - k @ S))    y = norm(q @ S)
        the output is y * silu(z)

    The delta rule first scales k to length 1, and q to length 1 / sqrt(key_dim). Head h uses the q
    and k of key head h // (num_heads // num_key_heads). The tensors have a float32 for each head.
    """

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    rate: Tensor
    step_bias: Tensor
    step_limits: tuple[float, float]
    skip: Tensor | None  # Mamba 2 has this,
    norm: Norm | None  # and the delta rule has this.
    offset: int  # the byte at which it begins in the recurrent state


@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters of a batch, with one entry for each row of logits."""

    temperature: NDArray[np.float32]  # 0 takes the first largest logit; else at least 1e-5
    top_k: NDArray[np.int32]  # 1 to the vocabulary's size
    top_p: NDArray[np.float32]  # above 0, at most 1
    keys: NDArray[np.uint32]  # [rows, 2]; the random numbers depend on nothing else


class AdapterSlots:
    """The LoRA adapters of one matrix. Each adds b(a(x)) to the product, for its own rows."""

    def __init__(self, kernels: "Backend") -> None:
        self._kernels = kernels
        self._factors: dict[int, tuple[Any, Any]] = {}  # by slot

    def clear(self, slot: int) -> None:
        self._factors.pop(slot, None)

    def put(self, slot: int, a: Tensor, b: Tensor) -> None:
        """Fill an empty slot. Passes that do not use the slot may run meanwhile."""
        self._factors[slot] = self._kernels.pack(a), self._kernels.pack(b)

    def linear(self, x: Tensor, matrix: Any, activation: Activation | None, plan: Any) -> Tensor:
        """`Kernels.linear` with the adapters. `plan` is a `PassPlan.adapters`."""
        linear, updates = self._kernels.linear, []
        for slot, rows in plan:
            if factors := self._factors.get(slot):
                inner = linear(x[rows], factors[0]).clone()  # The next call may reuse its buffer.
                updates.append((rows, linear(inner, factors[1]).clone()))
        if not updates:
            return linear(x, matrix, activation)
        y = linear(x, matrix)
        for rows, update in updates:
            y[rows] += update
        return self._kernels.apply(y, activation)


class Kernels(ABC, Generic[Matrix, ExpertSet, OwnPlan]):
    name: str  # /state shows this name.
    device: torch.device
    dtype: torch.dtype  # of activations
    can_map_weights = False  # from the machine's weight cache
    packs_codes = False  # Otherwise each code of a quantized weight takes a whole byte.
    is_deterministic = False  # Then a row's bits never depend on the other rows of its step.
    is_asynchronous = False  # Then a method returns before the device has done its work.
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

    def new_adapter_slots(self) -> AdapterSlots:
        return AdapterSlots(self)

    def new_memory(self, num_blocks: int, block_bytes: int) -> Tensor:
        """The bytes of a pool, as [block, byte]."""
        return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=self.device)

    def view_cache(self, group: CacheGroup, pages: Tensor) -> Cache:
        """Lay the planes out in a group's pages, which are [layer, block, byte] of `new_memory`."""
        block_size, planes = pages.shape[2] // group.layer_bytes, {}
        parts = pages.split([block_size * plane.num_bytes for plane in group.planes], dim=2)
        for plane, part in zip(group.planes, parts, strict=True):
            typed = part.view(getattr(torch, plane.dtype))
            planes[plane.name] = typed.unflatten(2, (block_size, *plane.shape))
        return Cache(planes, group.table or 0)

    def record(
        self,
        compute: Callable[[PassPlan], Outputs],
        caches: Sequence[Cache],
        state_memory: Tensor | None,
        largest: StepShape,
    ) -> Callable[[Batch], Graph | None]:
        """Record `compute` as graphs, if the back end has those.

        The result loads a batch into the graph that fits it, if one does. All tensor shards of a
        stage choose graphs of the same size, so `compute` may call collectives.
        """
        return lambda batch: None

    def upload(self, array: NDArray[Any]) -> Tensor:
        """`array` on the device, without waiting for the device."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Start to copy `tensors` to the host.

        The result waits for that and for all earlier work, but not for what is launched later. Any
        thread may call it.
        """
        if self.device.type == "cpu":
            return lambda: tensors
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.cuda.Event(blocking=True)  # Sleep, rather than spin beside the step thread.
        copied.record(torch.cuda.current_stream(self.device))

        def wait() -> list[Tensor]:
            torch.cuda.set_device(self.device)  # A new thread would open a context on GPU 0.
            copied.synchronize()
            return copies

        return wait

    @abstractmethod
    def plan(self, batch: Batch, cache: Cache) -> OwnPlan: ...

    def plan_pass(
        self, batch: Batch, caches: Sequence[Cache], state_memory: Tensor | None = None
    ) -> PassPlan:
        """`state_memory` is the pool, if the pass runs recurrent layers."""
        upload, adapters = self.upload, None
        if len(batch.adapters):
            of_rows, used = batch.for_each_row(batch.adapters), set(batch.adapters.tolist()) - {0}
            adapters = [(own - 1, upload(np.flatnonzero(of_rows == own))) for own in used]
        return PassPlan(
            [
                EntryPlan.of(batch, cache, upload) if cache.has_entries else self.plan(batch, cache)
                for cache in caches
            ],
            None if state_memory is None else self.plan_state(batch, state_memory),
            adapters,
            upload(batch.for_each_row(batch.are_long)) if len(batch.are_long) else None,
        )

    def plan_state(self, batch: Batch, memory: Tensor) -> StatePlan:
        rows = batch.tokens, batch.positions(), batch.logit_rows
        sequences = batch.row_starts, batch.lengths, batch.state_sources, batch.save_starts()
        tokens, positions, logit_rows = map(self.upload, rows)
        moves = map(self.upload, (*sequences, batch.state_rows, batch.state_targets))
        return StatePlan(tokens, positions, logit_rows, memory, *moves)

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
        """matrix(x), and then any activation. A gated activation needs a gated matrix."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiply each head of [rows, heads, inputs] with its share of a dense matrix."""

    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """matrix(x), in float32 whatever the activations' dtype."""

    @abstractmethod
    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Combine the two halves of each row, as `linear` does with an activation."""

    def apply(self, y: Tensor, activation: Activation | None) -> Tensor:
        """Apply an activation to a result of `linear` that was computed without it."""
        if activation is None:
            return y
        return self.activate(y if activation.is_gated else y.repeat(1, 2), activation)

    def sigmoid(self, x: Tensor) -> Tensor:
        """Returns a new tensor. `x` need not be contiguous."""
        return x.sigmoid()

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
        With a latent cache it has no value heads, since the key is also the value. A row of
        `rotation` is n cosines and n sines, by which elements i and i + n of each head turn
        together. The elements from 2n on stay as they are.
        """

    @abstractmethod
    def choose_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, counts: Tensor, top_k: int
    ) -> Tensor:
        """For each row, the best `top_k` of its sequence's first `counts` keys, as ids in int32.

        `queries` is [row, head, element]. A key's score is the sum over the heads of the head's
        weight times relu(query @ key). Lower ids win ties. The ids rise, and -1 fills the rest.
        """

    @abstractmethod
    def attend_chosen(
        self,
        queries: Tensor,
        sources: Sequence[tuple[Entries, Tensor]],
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """Each head of [row, head, element] attends to its row's ids in one or two sources.

        An entry is both the key and the value. A negative id stands for none.
        """

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, plan: StatePlan) -> Tensor:
        """The channels are the leading columns of `x`."""

    @abstractmethod
    def scan(self, qkv: Tensor, x: Tensor, recurrence: Recurrence, plan: StatePlan) -> Tensor:
        """A row of `qkv` is all q, all k and all v. A row of `x` ends with z, any b, and a."""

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
