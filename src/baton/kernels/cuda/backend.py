"""The kernel interface on a GPU.

Experts, latent attention and recurrent state run on the reference's kernels. Those synchronize with
the device, or launch work that depends on the batch, so no CUDA graph can record them.
"""

from collections.abc import Callable, Sequence
from subprocess import CalledProcessError

import torch
import triton  # type: ignore[import-untyped]  # It has no type information.
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.cuda import attention as paged
from baton.kernels.cuda import rotary, rowwise, sampling
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.graphs import Graphs
from baton.kernels.cuda.plan import CudaPlan, exact_sizes, list_work, pack, unpack
from baton.kernels.interface import Heads, Norm, SamplingParams
from baton.kernels.options import Activation
from baton.kernels.reference import ReferenceKernels, ReferencePlan, TorchKernels, TorchMatrix
from baton.kernels.steps import Batch, Cache, StepShape

_Plan = CudaPlan | ReferencePlan


class CudaKernels(TorchKernels[_Plan]):
    """Use it on the thread that made it: Triton launches on the thread's current device."""

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.device_info = DeviceInfo.of(device)
        self._reference = ReferenceKernels(device, dtype)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            _start_triton()

    def bind(
        self, forward: Callable[[Sequence[_Plan]], Tensor], caches: list[Cache], largest: StepShape
    ) -> Callable[[Batch], Tensor]:
        graphs = Graphs(forward, caches, largest, self.device_info)
        eager = super().bind(forward, caches, largest)
        return lambda batch: eager(batch) if (logits := graphs.run(batch)) is None else logits

    def plan(self, batch: Batch, cache: Cache) -> _Plan:
        if cache.is_latent:
            return self._reference.plan(batch, cache)
        lists = list_work(batch, cache, self.device_info)
        sizes = exact_sizes(lists)
        return unpack(self.upload(pack(lists, sizes)), sizes, cache)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(x, None, norm, self.device_info)

    def add_normalize(self, x: Tensor, addend: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(x, addend, norm, self.device_info)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(gate_up, activation, self.device_info)

    def attend(
        self, qkv: Tensor, heads: Heads, rotation: Tensor | None, plan: _Plan, layer: int
    ) -> Tensor:
        if isinstance(plan, ReferencePlan):
            return self._reference.attend(qkv, heads, rotation, plan, layer)
        rotary.rotate_and_write(qkv, heads, rotation, plan, layer, self.device_info)
        return paged.attend(qkv, heads, layer, plan, self.device_info)

    def logits(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        if x.is_cuda and x.element_size() == 2 and matrix.bias is None and len(x):
            # Logits that were rounded to 16 bits would often tie.
            return torch.mm(x, matrix.weight.dequantize(x.dtype).T, out_dtype=torch.float32)
        return super().logits(x, matrix)

    def sample(self, logits: Tensor, params: SamplingParams) -> Tensor:
        return sampling.sample(logits, self.upload(sampling.pack_params(params)))


def _start_triton() -> None:
    """Triton builds its launcher from C on first use. Fail on that before loading the weights."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, CalledProcessError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(
            f"Triton cannot start; it needs a C compiler and Python's headers: {cause}"
        ) from error
