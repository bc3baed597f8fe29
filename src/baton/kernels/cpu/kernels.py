"""The kernel interface on top of the C extension."""

import math
import sys
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.cpu.memory import Arena, Result, as_array, reserve
from baton.kernels.interface import Attention, Batch, Cache, Draws, Kernels, Norm

_DTYPES = {
    torch.bfloat16: _native.BFLOAT16,
    torch.float16: _native.FLOAT16,
    torch.float32: _native.FLOAT32,
}


@dataclass(frozen=True)
class CpuMatrix:
    native: "_native.Matrix"
    num_outputs: int
    num_inputs: int


@dataclass(frozen=True)
class CpuCache(Cache):
    memory: NDArray[np.uint8]  # what `keys` and `values` are views of


@dataclass(frozen=True)
class CpuPlan:
    native: "_native.Plan"
    batch: Batch


class CpuKernels(Kernels[CpuMatrix, CpuPlan]):
    """`num_threads` counts the calling thread. The default instruction set is the fastest."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, num_threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.name = f"cpu-{instruction_set}"
        self._context = _native.new_context(instruction_set, num_threads)
        self._arena = Arena()
        self._embedded, self._projected, self._gated = Result(), Result(), Result()
        self._attended, self._logits = Result(), Result()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> CpuMatrix:
        return self._pack(weight, None, bias)

    def pack_gated(self, gate: Tensor, up: Tensor, bias: Tensor | None = None) -> CpuMatrix:
        if gate.dtype != up.dtype:
            raise ValueError(f"The gate is {gate.dtype}, but the up projection is {up.dtype}.")
        return self._pack(gate, up, bias)

    def new_cache(self, shape: tuple[int, int, int, int, int], dtype: torch.dtype) -> CpuCache:
        num_layers, num_blocks, block_size, num_heads, head_dim = shape
        num_bytes = 2 * math.prod(shape) * dtype.itemsize
        memory = reserve(num_bytes + _native.CACHE_SLACK)
        pages = torch.from_numpy(memory[:num_bytes]).view(dtype)
        keys, values = pages.view(num_layers, num_blocks, num_heads, 2, -1).unbind(3)
        return CpuCache(
            keys=keys.unflatten(3, (head_dim, block_size)).permute(0, 1, 4, 2, 3),
            values=values.unflatten(3, (block_size, head_dim)).permute(0, 1, 3, 2, 4),
            memory=memory,
        )

    def plan(self, batch: Batch, cache: Cache, frequencies: Tensor) -> CpuPlan:
        if not isinstance(cache, CpuCache):
            raise ValueError("The cpu kernels need a cache from their own new_cache.")
        native = _native.new_plan(
            cache.memory,
            _dtype_code(cache.keys.dtype),
            cache.keys.shape,
            batch.row_starts,
            batch.lengths,
            np.ascontiguousarray(batch.block_tables),
            as_array(frequencies),
        )
        return CpuPlan(native, batch)

    def embed(self, table: CpuMatrix, plan: CpuPlan) -> Tensor:
        out = self._embedded.resize(len(plan.batch.tokens), table.num_inputs)
        _native.embed(self._context, table.native, plan.batch.tokens, out)
        return self._embedded.tensor

    def norm_linear(self, x: Tensor, norm: Norm, matrix: CpuMatrix) -> Tensor:
        return self._norm_linear(as_array(x), norm, matrix, self._projected)

    def norm_gated(
        self, x: Tensor, norm: Norm, matrix: CpuMatrix, extra: Tensor | None = None
    ) -> Tensor:
        return self._norm_linear(as_array(x), norm, matrix, self._gated, extra)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: CpuMatrix) -> None:
        _native.linear(
            self._context, matrix.native, as_array(x), None, 0.0, as_array(residual), True
        )

    def attend(self, qkv: Tensor, attention: Attention, layer: int, plan: CpuPlan) -> Tensor:
        rows = as_array(qkv)
        _native.attend(
            self._context,
            plan.native,
            layer,
            attention.num_heads,
            attention.num_kv_heads,
            attention.head_dim,
            sys.maxsize if attention.window is None else attention.window,
            *_unpack(attention.q_norm),
            *_unpack(attention.k_norm),
            rows,
            self._attended.resize(len(rows), attention.num_heads * attention.head_dim),
        )
        return self._attended.tensor

    def logits(self, x: Tensor, norm: Norm, head: CpuMatrix, plan: CpuPlan) -> Tensor:
        return self._norm_linear(as_array(x)[plan.batch.logit_rows], norm, head, self._logits)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows = np.ascontiguousarray(logits.numpy())
        tokens = np.empty(len(rows), np.int64)
        _native.sample(
            self._context, rows, draws.temperature, draws.top_k, draws.top_p, draws.keys, tokens
        )
        return torch.from_numpy(tokens)

    def _pack(self, weight: Tensor, up: Tensor | None, bias: Tensor | None) -> CpuMatrix:
        native = _native.pack(
            self._context,
            self._arena.allocate,
            _dtype_code(weight.dtype),
            _bits(weight),
            None if up is None else _bits(up),
            None if bias is None else bias.float().contiguous().numpy(force=True),
        )
        return CpuMatrix(native, *weight.shape)

    def _norm_linear(
        self,
        x: NDArray[np.float32],
        norm: Norm,
        matrix: CpuMatrix,
        result: Result,
        extra: Tensor | None = None,
    ) -> Tensor:
        out = result.resize(len(x), matrix.num_outputs)
        weight, addend = as_array(norm.weight), None if extra is None else as_array(extra)
        _native.linear(self._context, matrix.native, x, weight, norm.eps, out, False, addend)
        return result.tensor


def _dtype_code(dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise ValueError(f"The cpu kernels take bfloat16, float16 and float32, not {dtype}.")
    return _DTYPES[dtype]


def _bits(weight: Tensor) -> NDArray[np.int16 | np.float32]:
    """NumPy has no bfloat16, so 16-bit floats cross as integers."""
    weight = weight.detach().contiguous()
    return (weight.view(torch.int16) if weight.itemsize == 2 else weight).numpy()


def _unpack(norm: Norm | None) -> tuple[NDArray[np.float32] | None, float]:
    return (None, 0.0) if norm is None else (as_array(norm.weight), norm.eps)
