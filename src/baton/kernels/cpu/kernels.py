"""The kernel interface on top of the C extension.

Weights stream through the processor's caches, so the Python between two kernels runs cold, and
takes a tenth of a small model's step. The calls of a layer therefore remember their arguments: in
the next step of the same size they get the same tensors, and go straight to C. They remember
only the kernels' own buffers, since any other tensor would be kept alive for nothing.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache_spec import CacheGroup
from baton.host import SharedCores
from baton.kernels.cpu import _native
from baton.kernels.cpu.memory import Result, as_array, is_reused, reserve
from baton.kernels.cpu.packed import Allocate, Placement, Private
from baton.kernels.interface import Batch, Cache, Heads, Kernels, Norm, Plan, SamplingParams
from baton.kernels.options import Activation, Routing

_DTYPES = {
    torch.bfloat16: _native.BFLOAT16,
    torch.float16: _native.FLOAT16,
    torch.float32: _native.FLOAT32,
}


_Call = tuple[Any, Any, tuple[Any, ...], Tensor]
"""Two inputs of a method's last call, the C function's arguments for them, and the result."""

_NO_CALL: _Call = (None, None, (), torch.empty(0))


@dataclass(slots=True)
class CpuMatrix:
    native: "_native.Matrix"
    num_outputs: int  # of a gated matrix: the gate's and the up's together
    num_inputs: int
    last_call: _Call = _NO_CALL


@dataclass(frozen=True)
class CpuCache(Cache):
    memory: NDArray[np.uint8]  # what `keys` and `values` are views of


@dataclass(frozen=True)
class CpuPlan(Plan):
    native: "_native.Plan"


class CpuKernels(Kernels[CpuMatrix, "_native.Experts", CpuPlan]):
    """`num_threads` counts the calling thread. The default instruction set is the fastest."""

    device = torch.device("cpu")
    dtype = torch.float32
    can_map_weights = True

    def __init__(self, num_threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.name = f"cpu-{instruction_set}"
        self._context = _native.new_context(instruction_set, num_threads)
        self._placement: Placement = Private()
        self._last_calls: dict[Norm | Heads, _Call] = {}
        self._embedded, self._normalized, self._added = Result(), Result(), Result()
        self._projected, self._gated, self._activated = Result(), Result(), Result()
        self._attended, self._mixed, self._logits = Result(), Result(), Result()

    @classmethod
    def sharing(cls, cores: SharedCores) -> "CpuKernels":
        """Kernels with a thread for each of the cores, which use as many as they are granted."""
        kernels = cls(cores.num_cores)
        kernels.num_sharing = cores.num_workers
        _native.share_cores(kernels._context, cores.board_fd, cores.num_workers, cores.place)
        return kernels

    def claim_cores(self, weight: float) -> None:
        if self.num_sharing > 1:
            _native.claim_cores(self._context, weight)

    def withheld_seconds(self) -> float:
        return _native.withheld_seconds(self._context) if self.num_sharing > 1 else 0.0

    @contextmanager
    def placing(self, placement: Placement) -> Iterator[None]:
        """Matrices that are packed meanwhile go to `placement`, and not into private memory."""
        private, self._placement = self._placement, placement
        try:
            yield
        finally:
            self._placement = private

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> CpuMatrix:
        return self._pack(weight, None, bias)

    def pack_gated(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> CpuMatrix:
        if gate.dtype != up.dtype:
            raise ValueError(f"The gate is {gate.dtype}, but the up projection is {up.dtype}.")
        return self._pack(gate, up, bias)

    def pack_experts(self, experts: Sequence[tuple[CpuMatrix, CpuMatrix]]) -> "_native.Experts":
        return _native.pack_experts(
            self._context, tuple(m.native for pair in experts for m in pair)
        )

    def new_cache(self, group: CacheGroup, num_blocks: int, block_size: int) -> CpuCache:
        """Each block of each head is a page: its keys, transposed, and then its values."""
        plane, _ = group.planes
        (num_heads, head_dim), dtype = plane.shape, getattr(torch, plane.dtype)
        shape = (len(group.layers), num_blocks, num_heads, 2, block_size * head_dim)
        num_bytes = math.prod(shape) * dtype.itemsize
        memory = reserve(num_bytes + _native.CACHE_SLACK)
        keys, values = torch.from_numpy(memory[:num_bytes]).view(dtype).view(shape).unbind(3)
        keys = keys.unflatten(3, (head_dim, block_size)).permute(0, 1, 4, 2, 3)
        values = values.unflatten(3, (block_size, head_dim)).permute(0, 1, 3, 2, 4)
        return CpuCache({"keys": keys, "values": values}, memory)

    def plan(self, batch: Batch, cache: Cache) -> CpuPlan:
        if not isinstance(cache, CpuCache):
            raise ValueError("The cpu kernels need a cache from their own new_cache.")
        native = _native.new_plan(
            cache.memory,
            _dtype_code(cache.keys.dtype),
            cache.keys.shape,
            batch.row_starts,
            batch.lengths,
            np.ascontiguousarray(batch.block_tables),
        )
        tokens, positions = torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions())
        return CpuPlan(cache, tokens, positions, torch.from_numpy(batch.logit_rows), native)

    def embed(self, table: CpuMatrix, tokens: Tensor) -> Tensor:
        out = self._embedded.resize(len(tokens), table.num_inputs)
        _native.embed(self._context, table.native, tokens.numpy(), out)
        return self._embedded.tensor

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        rows = as_array(x)
        out = self._normalized.resize(*rows.shape)
        _native.normalize(self._context, rows, None, as_array(norm.weight), norm.eps, out)
        return self._normalized.tensor

    def add_normalize(self, x: Tensor, addend: Tensor, norm: Norm) -> Tensor:
        last_x, last_addend, arguments, result = self._last_calls.get(norm, _NO_CALL)
        if x is not last_x or addend is not last_addend:
            rows, gain = as_array(x), as_array(norm.weight)
            out, result = self._added.resize(*rows.shape), self._added.tensor
            arguments = self._context, rows, as_array(addend), gain, norm.eps, out
            if is_reused(x) and is_reused(addend):
                self._last_calls[norm] = x, addend, arguments, result
        _native.normalize(*arguments)
        return result

    def linear(self, x: Tensor, matrix: CpuMatrix, activation: Activation | None = None) -> Tensor:
        last_x, last_activation, arguments, result = matrix.last_call
        if x is not last_x or activation is not last_activation:
            if activation is None:
                buffer, width, terms = self._projected, matrix.num_outputs, None
            else:
                buffer, width, terms = self._gated, matrix.num_outputs // 2, _terms(activation)
            rows = as_array(x)
            out, result = buffer.resize(len(rows), width), buffer.tensor
            arguments = self._context, matrix.native, rows, terms, out
            if is_reused(x):
                matrix.last_call = x, activation, arguments, result
        _native.linear(*arguments)
        return result

    def logits(self, x: Tensor, matrix: CpuMatrix) -> Tensor:
        rows = as_array(x)
        out = self._logits.resize(len(rows), matrix.num_outputs)
        _native.linear(self._context, matrix.native, rows, None, out)
        return self._logits.tensor

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows = as_array(gate_up)
        out = self._activated.resize(len(rows), rows.shape[1] // 2)
        _native.activate(self._context, rows, _terms(activation), out)
        return self._activated.tensor

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = as_array(logits)
        shape = (len(rows), routing.top_k)
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _native.route(
            self._context,
            rows,
            None if bias is None else as_array(bias),
            routing.is_sigmoid,
            routing.renormalize,
            routing.scale,
            routing.num_groups,
            routing.top_groups,
            ids,
            weights,
        )
        return torch.from_numpy(ids), torch.from_numpy(weights)

    def mix_experts(
        self,
        x: Tensor,
        experts: "_native.Experts",
        activation: Activation,
        ids: Tensor,
        weights: Tensor,
    ) -> Tensor:
        rows, terms = as_array(x), _terms(activation)
        out = self._mixed.resize(*rows.shape)
        _native.mix_experts(self._context, experts, rows, terms, ids.numpy(), weights.numpy(), out)
        return self._mixed.tensor

    def cos_sin(self, angles: Tensor) -> Tensor:
        out = np.empty((len(angles), 2 * angles.shape[1]), np.float32)
        _native.cos_sin(angles.numpy(), out)
        return torch.from_numpy(out)

    def attend(
        self, qkv: Tensor, heads: Heads, rotation: Tensor | None, plan: CpuPlan, layer: int
    ) -> Tensor:
        last_qkv, options, arrays, result = self._last_calls.get(heads, _NO_CALL)
        if qkv is not last_qkv:
            options, rows = options or _options(heads), as_array(qkv)
            out = self._attended.resize(len(rows), heads.num_heads * heads.head_dim)
            arrays, result = (rows, out), self._attended.tensor
            if is_reused(qkv):
                self._last_calls[heads] = qkv, options, arrays, result
        turns = None if rotation is None else as_array(rotation)
        arguments: tuple[Any, ...] = (*options, turns, *arrays)
        _native.attend(self._context, plan.native, layer, *arguments)
        return result

    def sample(self, logits: Tensor, params: SamplingParams) -> Tensor:
        rows = np.ascontiguousarray(logits.numpy())
        tokens = np.empty(len(rows), np.int64)
        _native.sample(
            self._context, rows, params.temperature, params.top_k, params.top_p, params.keys, tokens
        )
        return torch.from_numpy(tokens)

    def _pack(self, weight: Tensor, up: Tensor | None, bias: Tensor | None) -> CpuMatrix:
        context, dtype = self._context, _dtype_code(weight.dtype)

        def pack(allocate: Allocate) -> "_native.Matrix":
            up_bits = None if up is None else _bits(up)
            floats = None if bias is None else bias.float().contiguous().numpy(force=True)
            return _native.pack(context, allocate, dtype, _bits(weight), up_bits, floats)

        def adopt(allocate: Allocate) -> "_native.Matrix":
            return _native.adopt(
                context, allocate, dtype, len(weight), weight.shape[1], up is not None
            )

        native = self._placement.place(pack, adopt)
        return CpuMatrix(native, len(weight) * (1 if up is None else 2), weight.shape[1])


def _terms(activation: Activation) -> tuple[float, float, float, float]:
    return activation.alpha, activation.beta, activation.offset, activation.limit


def _dtype_code(dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise ValueError(f"The cpu kernels take bfloat16, float16 and float32, not {dtype}.")
    return _DTYPES[dtype]


def _bits(weight: Tensor) -> NDArray[np.int16 | np.float32]:
    """NumPy has no bfloat16, so 16-bit floats cross as integers."""
    weight = weight.detach().contiguous()
    return (weight.view(torch.int16) if weight.itemsize == 2 else weight).numpy()


def _options(heads: Heads) -> tuple[Any, ...]:
    return (
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        heads.scale,
        sys.maxsize if heads.window is None else heads.window,
        *_unpack(heads.q_norm),
        *_unpack(heads.k_norm),
        None if heads.sinks is None else as_array(heads.sinks),
    )


def _unpack(norm: Norm | None) -> tuple[NDArray[np.float32] | None, float]:
    return (None, 0.0) if norm is None else (as_array(norm.weight), norm.eps)
