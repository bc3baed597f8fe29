"""The kernel interface on a GPU. No method waits for the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from subprocess import CalledProcessError

import torch
import triton  # type: ignore[import-untyped]  # It has no type information.
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.cuda import attention, mixture, recurrent, rotary, rowwise, sampling, sparse
from baton.kernels.cuda.adapters import CudaAdapterSlots
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.graphs import MAX_RANK, Graphs
from baton.kernels.cuda.matrices import CudaMatrix, Packed
from baton.kernels.cuda.plan import CudaPlan, Planner, exact_sizes, pack
from baton.kernels.cuda.products import Groups, multiply
from baton.kernels.interface import Convolution, Heads, Kernels, Norm, Recurrence, SamplingParams
from baton.kernels.options import Activation, Routing
from baton.kernels.steps import (
    Batch,
    Cache,
    Entries,
    EntryPlan,
    Graph,
    Outputs,
    PassPlan,
    StatePlan,
    StepShape,
)
from baton.kernels.weight import Weight

_Experts = tuple[CudaMatrix, CudaMatrix]  # the stack of gated matrices, and that of down matrices


class CudaKernels(Kernels[CudaMatrix, _Experts, CudaPlan]):
    """Use it on the thread that made it: Triton launches on the thread's current device."""

    packs_codes = True
    is_asynchronous = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, is_deterministic: bool = False
    ) -> None:
        self.device, self.dtype, self.is_deterministic = device, dtype, is_deterministic
        self.device_info = DeviceInfo.of(device, is_deterministic)
        capability = self.device_info.capability
        self.name = f"cuda-deterministic-sm{capability}" if is_deterministic else "cuda"
        self._adapter_slots: list[CudaAdapterSlots] = []
        if device.type == "cuda":
            torch.cuda.set_device(device)
            _start_triton()

    def pack(self, weight: Weight | Tensor, bias: Tensor | None = None) -> CudaMatrix:
        return self.pack_stacked([Weight.of(weight)], bias)

    def pack_stacked(self, weights: Sequence[Weight], bias: Tensor | None = None) -> CudaMatrix:
        runs = map(Weight.join, Weight.split_unlike(weights))
        parts = tuple(Packed.of(run, self.device, self.dtype) for run in runs)
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True).contiguous()
        return CudaMatrix(parts, bias)

    def pack_experts(self, experts: Sequence[tuple[CudaMatrix, CudaMatrix]]) -> _Experts:
        gate_ups, downs = zip(*experts, strict=True)
        return CudaMatrix.stack(gate_ups, self.dtype), CudaMatrix.stack(downs, self.dtype)

    def new_adapter_slots(self) -> CudaAdapterSlots:
        self._adapter_slots.append(CudaAdapterSlots(self, self.device_info))
        return self._adapter_slots[-1]

    def record(
        self,
        compute: Callable[[PassPlan], Outputs],
        caches: Sequence[Cache],
        state_memory: Tensor | None,
        largest: StepShape,
    ) -> Callable[[Batch], Graph | None]:
        if any(cache.has_entries for cache in caches):  # Their launches depend on the contexts.
            return super().record(compute, caches, state_memory, largest)
        planner = Planner(caches, state_memory, self.device_info)
        graphs = Graphs(compute, planner, largest, self.device)
        return lambda batch: graphs.load(batch) if self._max_rank(batch) <= MAX_RANK else None

    def plan(self, batch: Batch, cache: Cache) -> CudaPlan:
        (plan,) = self.plan_pass(batch, [cache]).plans
        assert isinstance(plan, CudaPlan)
        return plan

    def plan_pass(
        self, batch: Batch, caches: Sequence[Cache], state_memory: Tensor | None = None
    ) -> PassPlan:
        planner = Planner(caches, state_memory, self.device_info)
        sizes = exact_sizes(lists := planner.list_work(batch))
        packed, num_tables = self.upload(pack(lists, sizes)), len(batch.block_tables)
        whole = planner.unpack(packed, sizes, num_tables, self._max_rank(batch))
        plans = [
            EntryPlan.of(batch, plan.cache, self.upload) if plan.cache.has_entries else plan
            for plan in whole.plans
        ]
        return replace(whole, plans=plans)

    def embed(self, table: CudaMatrix, tokens: Tensor) -> Tensor:
        return table.parts[0].unpack(tokens).dequantize(self.dtype).contiguous()

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(x, None, norm, self.device_info)

    def add_normalize(self, x: Tensor, addend: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(x, addend, norm, self.device_info)

    def linear(self, x: Tensor, matrix: CudaMatrix, activation: Activation | None = None) -> Tensor:
        return self.apply(multiply(x, matrix, self.device_info), activation)

    def linear_by_head(self, x: Tensor, matrix: CudaMatrix) -> Tensor:
        (num_rows, num_heads, _), by_head = x.shape, x.transpose(0, 1)
        if self.is_deterministic:
            ends = num_rows * torch.arange(1, num_heads + 1, dtype=torch.int32, device=x.device)
            stack, rows = replace(matrix, count=num_heads), by_head.contiguous().flatten(0, 1)
            y = multiply(rows, stack, self.device_info, Groups(ends)).view(num_heads, num_rows, -1)
        else:
            y = torch.bmm(by_head, matrix.parts[0].codes.unflatten(0, (num_heads, -1)).mT)
        return y.transpose(0, 1)

    def logits(self, x: Tensor, matrix: CudaMatrix) -> Tensor:
        return multiply(x, matrix, self.device_info, out_dtype=torch.float32)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(gate_up, activation, self.device_info)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return mixture.route(logits, routing, bias, self.device_info)

    def mix_experts(
        self, x: Tensor, experts: _Experts, activation: Activation, ids: Tensor, weights: Tensor
    ) -> Tensor:
        (gate_up, down), device_info = experts, self.device_info
        groups, places = mixture.sort_pairs(ids, gate_up.count, device_info)
        inner = self.apply(multiply(x, gate_up, device_info, groups), activation)
        outputs = multiply(inner, down, device_info, Groups(groups.ends))
        return mixture.add_pairs(outputs, places, weights, device_info)

    def attend(
        self, qkv: Tensor, heads: Heads, rotation: Tensor | None, plan: CudaPlan, layer: int
    ) -> Tensor:
        rotary.rotate_and_write(qkv, heads, rotation, plan, layer, self.device_info)
        return attention.attend(qkv, heads, layer, plan, self.device_info)

    def choose_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, counts: Tensor, top_k: int
    ) -> Tensor:
        return sparse.choose_entries(queries, weights, keys, counts, top_k)

    def attend_chosen(
        self,
        queries: Tensor,
        sources: Sequence[tuple[Entries, Tensor]],
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        return sparse.attend_chosen(queries, sources, scale, sinks)

    def convolve(self, x: Tensor, convolution: Convolution, plan: StatePlan) -> Tensor:
        return recurrent.convolve(x, convolution, plan, self.device_info)

    def scan(self, qkv: Tensor, x: Tensor, recurrence: Recurrence, plan: StatePlan) -> Tensor:
        return recurrent.scan(qkv, x, recurrence, plan, self.device_info)

    def sample(self, logits: Tensor, params: SamplingParams) -> Tensor:
        return sampling.sample(logits, self.upload(sampling.pack_params(params)))

    def _max_rank(self, batch: Batch) -> int:
        used = set(batch.adapters.tolist()) - {0}
        ranks = (slots.rank_of(own - 1) for own in used for slots in self._adapter_slots)
        return max(ranks, default=0)


def _start_triton() -> None:
    """Triton builds its launcher from C on first use. Fail on that before loading the weights."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, CalledProcessError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(
            f"Triton cannot start; it needs a C compiler and Python's headers: {cause}"
        ) from error
