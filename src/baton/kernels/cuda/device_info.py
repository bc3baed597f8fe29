"""What the kernels need to know about the GPU, and the tile sizes that follow from it."""

from dataclasses import dataclass

import torch
import triton  # type: ignore[import-untyped]  # It has no type information.

from baton.errors import SetupError

INTERPRETED: bool = triton.knobs.runtime.interpret
"""Whether TRITON_INTERPRET is set, so that the kernels run as NumPy code on the CPU."""


@dataclass(frozen=True)
class Tiling:
    """How one program of the attention kernel walks the cache."""

    queries: int
    keys: int  # in one turn of its loop
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class ProductTiling:
    """What one program of a matrix product computes."""

    rows: int
    outputs: int
    columns: int  # in one turn of its loop
    num_warps: int
    num_stages: int


_FEW_ROWS = ProductTiling(rows=16, outputs=32, columns=128, num_warps=4, num_stages=4)
_SOME_ROWS = ProductTiling(rows=64, outputs=64, columns=128, num_warps=4, num_stages=3)
MANY_ROWS = ProductTiling(rows=128, outputs=128, columns=64, num_warps=8, num_stages=3)
_FLOAT32 = ProductTiling(rows=32, outputs=64, columns=32, num_warps=4, num_stages=2)


@dataclass(frozen=True)
class DeviceInfo:
    capability: int  # 80 is an A100, 90 an H100
    num_multiprocessors: int
    shared_memory: int  # the bytes that one program may use
    # The order of a sum depends on the tiling. With this set, no tiling depends on the batch.
    is_deterministic: bool = False

    @classmethod
    def of(cls, device: torch.device, is_deterministic: bool = False) -> "DeviceInfo":
        if device.type == "cpu":
            return cls(80, 4, 163 << 10, is_deterministic)
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            raise SetupError(
                f"The cuda kernels need compute capability 8.0, and the {gpu.name} has "
                f"{gpu.major}.{gpu.minor}. Use --kernels reference --dtype float16."
            )
        capability = gpu.major * 10 + gpu.minor
        shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # unstubbed
        return cls(capability, gpu.multi_processor_count, shared_memory, is_deterministic)

    @property
    def overlaps_launches(self) -> bool:
        """From Hopper on, a kernel can be launched while the one before it still runs."""
        return self.capability >= 90

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_grouped_mm(self) -> bool:
        """On other cards, torch's `grouped_mm` loops over the groups and waits for the device."""
        return self.capability // 10 in (9, 10)

    @property
    def num_decode_programs(self) -> int:
        """How many programs must read the cache at once to use the memory's bandwidth."""
        return 4 * self.num_multiprocessors

    def chunk_tiling(self, tile_dim: int, itemsize: int) -> Tiling:
        """The tiling for prefill chunks, which are compute-bound."""
        # Wide heads fill the shared memory. float32 does not run on tensor cores, and large
        # tiles of it take half a minute to compile.
        if tile_dim > 128 or itemsize > 2:
            keys = 32 if tile_dim * itemsize <= 512 else 16
            queries = 32 if tile_dim * itemsize <= 1024 else 16
            return Tiling(queries=queries, keys=keys, num_warps=4, num_stages=2)
        if self.shared_memory < 160 << 10:
            return Tiling(queries=64, keys=32, num_warps=4, num_stages=3)
        if self.is_deterministic:  # Decodes get this tiling too, and have few queries.
            return Tiling(queries=64, keys=64, num_warps=4, num_stages=3)
        return Tiling(queries=128, keys=64, num_warps=4, num_stages=3)

    def decode_tiling(self, tile_dim: int, itemsize: int) -> Tiling:
        """The tiling for decodes, which are memory-bound. Tensor cores need at least 16 queries."""
        keys = max(16, min(64, (16 << 10) // (tile_dim * itemsize)))
        return Tiling(queries=16, keys=keys, num_warps=4, num_stages=2)

    def product_tiling(self, num_rows: int, itemsize: int) -> ProductTiling:
        """`num_rows` is how many rows one matrix multiplies; for experts, the average."""
        if itemsize > 2:
            return _FLOAT32
        if self.is_deterministic or _FEW_ROWS.rows < num_rows <= 2 * _SOME_ROWS.rows:
            return _SOME_ROWS
        return _FEW_ROWS if num_rows <= _FEW_ROWS.rows else MANY_ROWS
