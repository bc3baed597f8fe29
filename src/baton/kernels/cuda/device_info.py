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
class DeviceInfo:
    capability: int  # 80 is an A100, 90 an H100
    num_multiprocessors: int
    shared_memory: int  # the bytes that one program may use

    @classmethod
    def of(cls, device: torch.device) -> "DeviceInfo":
        if device.type == "cpu":
            return cls(capability=80, num_multiprocessors=4, shared_memory=163 << 10)
        gpu = torch.cuda.get_device_properties(device)
        if gpu.major < 8:
            raise SetupError(
                f"The cuda kernels need compute capability 8.0, and the {gpu.name} has "
                f"{gpu.major}.{gpu.minor}. Use --kernels reference --dtype float16."
            )
        capability = gpu.major * 10 + gpu.minor
        shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]  # unstubbed
        return cls(capability, gpu.multi_processor_count, shared_memory)

    @property
    def overlaps_launches(self) -> bool:
        """From Hopper on, a kernel can be launched while the one before it still runs."""
        return self.capability >= 90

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
            return Tiling(queries=32, keys=keys, num_warps=4, num_stages=2)
        if self.shared_memory < 160 << 10:
            return Tiling(queries=64, keys=32, num_warps=4, num_stages=3)
        return Tiling(queries=128, keys=64, num_warps=4, num_stages=3)

    def decode_tiling(self, tile_dim: int, itemsize: int) -> Tiling:
        """The tiling for decodes, which are memory-bound. Tensor cores need at least 16 queries."""
        keys = max(16, min(64, (16 << 10) // (tile_dim * itemsize)))
        return Tiling(queries=16, keys=keys, num_warps=4, num_stages=2)
