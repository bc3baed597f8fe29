"""The kernel interface on top of the C extension.

Weights stream through the processor's caches, so the Python between two kernels runs cold, and
takes a tenth of a small model's step. The calls of a layer therefore remember their arguments: in
the next step of the same size they get the same tensors, and go straight to C. They remember
only the kernels' own buffers, since any other tensor would be kept alive for nothing.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from baton.kernels.cpu.packed import NO_CALL, Call, CpuMatrix, Mapper, Packer, Recorder
from baton.kernels.cpu.quantized_layout import DTYPES
from baton.kernels.interface import Convolution, Heads, Kernels, Norm, Recurrence, SamplingParams
from baton.kernels.options import Activation, Routing
from baton.kernels.steps import Batch, Cache, Entries, Plan, StatePlan
from baton.kernels.weight import Weight


@dataclass(frozen=True, kw_only=True)
class CpuCache(Cache):
    memory: NDArray[np.uint8]  # the pool, from the group's first page on
    block_bytes: int


@dataclass(frozen=True)
class CpuPlan(Plan):
    native: "_native.Plan"


class CpuKernels(Kernels[CpuMatrix, "_native.Experts", CpuPlan]):
    """`num_threads` counts the calling thread. The default instruction set is the fastest."""

    device = torch.device("cpu")
    dtype = torch.float32
    can_map_weights = True
    packs_codes = True
    is_deterministic = True

    def __init__(self, num_threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.name = f"cpu-{instruction_set}"
        self._context = _native.new_context(instruction_set, num_threads)
        self._packer = Packer(self._context)
        self._last_calls: dict[Norm | Heads, Call] = {}
        self._embedded, self._normalized, self._added = Result(), Result(), Result()
        self._projected, self._gated, self._activated = Result(), Result(), Result()
        self._attended, self._mixed, self._logits = Result(), Result(), Result()
        self._by_head, self._convolved, self._scanned = Result(), Result(), Result()

    @classmethod
    def sharing(cls, cores: SharedCores) -> "CpuKernels":
        """Kernels with a thread for each of the cores, which use as many as they are granted."""
        kernels = cls(cores.num_cores)
        kernels.num_sharing = cores.num_workers
        _native.share_cores(kernels._context, cores.board_fd, cores.num_places, cores.place)
        return kernels

    def claim_cores(self, weight: float) -> None:
        if self.num_sharing > 1:
            _native.claim_cores(self._context, weight)

    def withheld_seconds(self) -> float:
        return _native.withheld_seconds(self._context) if self.num_sharing > 1 else 0.0

    def recording(self, write: Callable[[memoryview], None]) -> AbstractContextManager[None]:
        """The matrices that are kept meanwhile go to `write`, and cannot be used."""
        return self._packing_with(Recorder(self._context, write))

    def mapping(self, content: memoryview) -> AbstractContextManager[None]:
        """The matrices that are kept meanwhile come from `content`, which was recorded."""
        return self._packing_with(Mapper(self._context, content))

    def keep(self, pack: Callable[[], CpuMatrix]) -> CpuMatrix:
        return self._packer.keep(pack)

    def pack(self, weight: Weight | Tensor, bias: Tensor | None = None) -> CpuMatrix:
        return self._packer.pack(Weight.of(weight), None, bias)

    def pack_stacked(self, weights: Sequence[Weight], bias: Tensor | None = None) -> CpuMatrix:
        runs = Weight.split_unlike(weights)
        sizes = [sum(weight.num_outputs for weight in run) for run in runs]
        biases = [None] * len(runs) if bias is None else bias.split(sizes)
        each = list(map(self.pack, map(Weight.join, runs), biases))
        return CpuMatrix(tuple(m.parts[0] for m in each), tuple(m.layouts[0] for m in each))

    def pack_gated(
        self, gate: Weight | Tensor, up: Weight | Tensor, bias: Tensor | None = None
    ) -> CpuMatrix:
        return self._packer.pack(Weight.of(gate), Weight.of(up), bias)

    def pack_experts(self, experts: Sequence[tuple[CpuMatrix, CpuMatrix]]) -> "_native.Experts":
        return _native.pack_experts(
            self._context, tuple(m.parts[0] for pair in experts for m in pair)
        )

    def new_memory(self, num_blocks: int, block_bytes: int) -> Tensor:
        memory = torch.from_numpy(reserve(num_blocks * block_bytes + _native.CACHE_SLACK))
        return memory[: num_blocks * block_bytes].view(num_blocks, block_bytes)

    def view_cache(self, group: CacheGroup, pages: Tensor) -> CpuCache:
        """A page has each head in turn, and each head its planes. Keys are transposed."""
        num_heads, block_size = group.planes[0].shape[0], pages.shape[2] // group.layer_bytes
        sizes = [block_size * plane.num_bytes // num_heads for plane in group.planes]
        parts = torch.unflatten(pages, 2, (num_heads, -1)).split(sizes, dim=3)
        planes = {}
        for plane, part in zip(group.planes, parts, strict=True):
            typed = part.view(getattr(torch, plane.dtype))
            if plane.name == "keys":
                typed = typed.unflatten(3, (-1, block_size)).mT
            else:
                typed = typed.unflatten(3, (block_size, *plane.shape[1:]))
            planes[plane.name] = typed.transpose(2, 3)
        return CpuCache(
            planes, group.table or 0, memory=_memory_from(pages), block_bytes=pages.stride(1)
        )

    def plan(self, batch: Batch, cache: Cache) -> CpuPlan:
        if not isinstance(cache, CpuCache):
            raise ValueError("The cpu kernels need a cache from their own view_cache.")
        native = _native.new_plan(
            cache.memory,
            DTYPES[cache.keys.dtype],
            cache.keys.shape,
            cache.block_bytes,
            cache.is_latent,
            batch.row_starts,
            batch.lengths,
            np.ascontiguousarray(batch.block_tables[cache.table]),
        )
        tokens, positions = torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions())
        return CpuPlan(tokens, positions, torch.from_numpy(batch.logit_rows), cache, native)

    def embed(self, table: CpuMatrix, tokens: Tensor) -> Tensor:
        out = self._embedded.resize(len(tokens), table.num_inputs)
        _native.embed(self._context, table.parts[0], tokens.numpy(), out)
        return self._embedded.tensor

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        rows = as_array(x)
        out = self._normalized.resize(*rows.shape)
        _native.normalize(self._context, rows, None, as_array(norm.weight), norm.eps, out)
        return self._normalized.tensor

    def add_normalize(self, x: Tensor, addend: Tensor, norm: Norm) -> Tensor:
        last_x, last_addend, arguments, result = self._last_calls.get(norm, NO_CALL)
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
                if activation.is_gated != matrix.layouts[0].is_gated:
                    raise ValueError("Only a gated matrix takes a gated activation, and no other.")
                buffer, width, terms = (
                    self._gated,
                    matrix.layouts[0].num_outputs,
                    _terms(activation),
                )
            rows = as_array(x)
            out, result = buffer.resize(len(rows), width), buffer.tensor
            arguments = self._context, matrix.parts, rows, terms, out
            if is_reused(x):
                matrix.last_call = x, activation, arguments, result
        _native.linear(*arguments)
        return result

    def linear_by_head(self, x: Tensor, matrix: CpuMatrix) -> Tensor:
        num_rows, num_heads, _ = x.shape
        rows, out = x.flatten(1).numpy(), self._by_head.resize(num_rows, matrix.num_outputs)
        _native.linear_by_head(self._context, matrix.parts[0], num_heads, rows, out)
        return self._by_head.tensor.view(num_rows, num_heads, -1)

    def logits(self, x: Tensor, matrix: CpuMatrix) -> Tensor:
        rows = as_array(x)
        out = self._logits.resize(len(rows), matrix.num_outputs)
        _native.linear(self._context, matrix.parts, rows, None, out)
        return self._logits.tensor

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows = as_array(gate_up)
        out = self._activated.resize(len(rows), rows.shape[1] // 2)
        _native.activate(self._context, rows, _terms(activation), out)
        return self._activated.tensor

    def sigmoid(self, x: Tensor) -> Tensor:
        out = x.clone(memory_format=torch.contiguous_format)
        _native.sigmoid(self._context, out.view(-1).numpy())
        return out

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = as_array(logits)
        shape = (len(rows), routing.top_k)
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _native.route(
            self._context,
            rows,
            None if bias is None else as_array(bias),
            routing.scoring,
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
        last_qkv, options, arrays, result = self._last_calls.get(heads, NO_CALL)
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

    def choose_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, counts: Tensor, top_k: int
    ) -> Tensor:
        ids, rows = np.empty((len(queries), top_k), np.int32), queries.flatten(1).numpy()
        arrays = weights.numpy(), _entries(keys), counts.numpy()
        _native.choose_entries(self._context, rows, queries.shape[1], *arrays, ids)
        return torch.from_numpy(ids)

    def attend_chosen(
        self,
        queries: Tensor,
        sources: Sequence[tuple[Entries, Tensor]],
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        rows, own = queries.flatten(1).numpy(), None if sinks is None else as_array(sinks)
        chosen = tuple((_entries(entries), ids.numpy()) for entries, ids in sources)
        out = self._attended.resize(*rows.shape)
        _native.attend_chosen(self._context, rows, queries.shape[1], chosen, scale, own, out)
        return self._attended.tensor.view(queries.shape)

    def convolve(self, x: Tensor, convolution: Convolution, plan: StatePlan) -> Tensor:
        rows, weight, bias = as_array(x), as_array(convolution.weight), as_array(convolution.bias)
        states, out = (
            _states(plan, convolution.offset),
            self._convolved.resize(len(rows), len(bias)),
        )
        _native.convolve(self._context, states, weight, bias, convolution.has_silu, rows, out)
        return self._convolved.tensor

    def scan(self, qkv: Tensor, x: Tensor, recurrence: Recurrence, plan: StatePlan) -> Tensor:
        rows, num_heads, skip = as_array(x), recurrence.num_heads, recurrence.skip
        _native.scan(
            self._context,
            _states(plan, recurrence.offset),
            (num_heads, recurrence.num_key_heads, recurrence.key_dim, recurrence.value_dim),
            as_array(recurrence.rate),
            as_array(recurrence.step_bias),
            recurrence.step_limits,
            None if skip is None else as_array(skip),
            _unpack(recurrence.norm),
            as_array(qkv),
            rows,
            self._scanned.resize(len(rows), num_heads * recurrence.value_dim),
        )
        return self._scanned.tensor

    def sample(self, logits: Tensor, params: SamplingParams) -> Tensor:
        rows = np.ascontiguousarray(logits.numpy())
        tokens = np.empty(len(rows), np.int64)
        _native.sample(
            self._context, rows, params.temperature, params.top_k, params.top_p, params.keys, tokens
        )
        return torch.from_numpy(tokens)

    @contextmanager
    def _packing_with(self, packer: Packer) -> Iterator[None]:
        private, self._packer = self._packer, packer
        try:
            yield
        finally:
            self._packer = private


def _terms(activation: Activation) -> tuple[float, float, float, float]:
    return activation.alpha, activation.beta, activation.offset, activation.limit


def _options(heads: Heads) -> tuple[Any, ...]:
    return (
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        heads.scale,
        heads.soft_cap or 0.0,
        sys.maxsize if heads.window is None else heads.window,
        *_unpack(heads.q_norm),
        *_unpack(heads.k_norm),
        None if heads.sinks is None else as_array(heads.sinks),
        heads.writes,
    )


def _memory_from(start: Tensor) -> NDArray[np.uint8]:
    """The bytes of a pool, from this view's first element to the pool's end."""
    whole = torch.empty(0, dtype=torch.uint8).set_(start.untyped_storage())
    return whole[int(start.storage_offset()) * start.itemsize :].numpy()


def _entries(entries: Entries) -> Any:
    pages, plan = entries.pages, entries.plan
    sizes = pages.shape[1], entries.stride * pages.itemsize, pages.stride(0) * pages.itemsize
    tables = plan.tables.numpy(), plan.sequences.numpy()
    return _memory_from(pages), DTYPES[pages.dtype], *sizes, *tables


def _states(plan: StatePlan, offset: int) -> Any:
    moves = plan.row_starts, plan.lengths, plan.state_sources, plan.state_rows, plan.state_targets
    return as_array(plan.memory), offset, *(tensor.numpy() for tensor in moves)


def _unpack(norm: Norm | None) -> tuple[NDArray[np.float32] | None, float]:
    return (None, 0.0) if norm is None else (as_array(norm.weight), norm.eps)
