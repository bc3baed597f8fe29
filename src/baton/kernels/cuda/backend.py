"""The kernel interface on a GPU. No method waits for the device."""

from collections.abc import Callable
from subprocess import CalledProcessError

import torch
import triton  # type: ignore[import-untyped]  # It has no type information.
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.cuda import attention as paged
from baton.kernels.cuda import rotary, rowwise, sampling
from baton.kernels.cuda.card import Card
from baton.kernels.cuda.graphs import Graphs
from baton.kernels.cuda.plan import CudaPlan, exact_sizes, list_work, pack, unpack
from baton.kernels.interface import Attention, Batch, Cache, Draws, Kernels, Norm, StepShape
from baton.kernels.reference import Linear


class CudaKernels(Kernels[Linear, CudaPlan]):
    """Use it on the thread that made it: Triton launches on the thread's current device."""

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.card = Card.of(device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            _start_triton()

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear.copy_of(weight, bias, self.device, self.dtype)

    def bind(
        self,
        forward: Callable[[CudaPlan], Tensor],
        cache: Cache,
        frequencies: Tensor,
        largest: StepShape,
    ) -> Callable[[Batch], Tensor]:
        graphs = Graphs(forward, cache, frequencies, largest, self.card)
        eager = super().bind(forward, cache, frequencies, largest)
        return lambda batch: eager(batch) if (logits := graphs.run(batch)) is None else logits

    def plan(self, batch: Batch, cache: Cache, frequencies: Tensor) -> CudaPlan:
        lists = list_work(batch, cache, self.card)
        sizes = exact_sizes(lists)
        return unpack(self.upload(pack(lists, sizes)), sizes, cache, frequencies)

    def embed(self, table: Linear, plan: CudaPlan) -> Tensor:
        return table.weight.index_select(0, plan.tokens)

    def norm_linear(self, x: Tensor, norm: Norm, matrix: Linear) -> Tensor:
        return matrix(rowwise.normalize(x, norm, self.card))

    def norm_gated(
        self, x: Tensor, norm: Norm, matrix: Linear, extra: Tensor | None = None
    ) -> Tensor:
        both = self.norm_linear(x, norm, matrix)
        if extra is not None:
            both += extra
        return rowwise.gate(both, self.card)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Linear) -> None:
        residual.addmm_(x, matrix.weight.T)
        if matrix.bias is not None:
            residual += matrix.bias

    def attend(self, qkv: Tensor, attention: Attention, layer: int, plan: CudaPlan) -> Tensor:
        rotary.rotate_and_write(qkv, attention, layer, plan, self.card)
        return paged.attend(qkv, attention, layer, plan, self.card)

    def logits(self, x: Tensor, norm: Norm, head: Linear, plan: CudaPlan) -> Tensor:
        x = rowwise.normalize(x.index_select(0, plan.logit_rows), norm, self.card)
        if x.is_cuda and x.element_size() == 2 and head.bias is None and len(x):
            # Logits that were rounded to 16 bits would often tie.
            return torch.mm(x, head.weight.T, out_dtype=torch.float32)
        return head(x).float()

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, self.upload(sampling.pack_draws(draws)))


def _start_triton() -> None:
    """Triton builds its launcher from C on first use. Fail on that before loading the weights."""
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, CalledProcessError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(
            f"Triton cannot start; it needs a C compiler and Python's headers: {cause}"
        ) from error
