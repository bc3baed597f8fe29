"""How a model's cache lies in a pool's blocks, and how blocks move to the host tier and back."""

import pytest
import torch
from msgspec.structs import replace

from baton.cache_spec import CacheGroup, CacheSpec, Plane, key_value_planes
from baton.core.protocol.events import RestoreKV, StoreKV
from baton.kernels.cpu import CpuKernels
from baton.kernels.reference import ReferenceKernels
from baton.runner.pool import KVPool
from tests.steps import LIMITS

BACK_ENDS = [ReferenceKernels(torch.device("cpu"), torch.float32), CpuKernels(1)]


def arrange(pattern, dtype="float16", full=(4, 256), windowed=(4, 256)):
    """Each letter is a layer: of full attention, with a window, or with state."""
    kinds = {
        "f": (key_value_planes(*full, dtype), None, 0),
        "w": (key_value_planes(*windowed, dtype), 1024, 0),
        "s": ((Plane("state", (4, 8, 8), "float32"),), None, None),
    }
    layers = ((i, *kinds[letter]) for i, letter in enumerate(pattern))
    return CacheSpec.arrange(
        tuple(CacheGroup(p, window, (i,), table) for i, p, window, table in layers)
    )


@pytest.mark.parametrize(
    "spec",
    [
        arrange("f" * 30),
        arrange("wf" * 18),  # gpt-oss
        arrange("wwwwwf" * 5 + "wwww"),  # Gemma 3 4B
        arrange("wwwwwf" * 10 + "ww"),  # Gemma 3 27B
        arrange("wwwwwf" * 10, full=(4, 512), windowed=(16, 256)),  # Gemma 4 31B
        arrange("wwwwf" * 3, full=(1, 512), windowed=(1, 256)),  # Gemma 4 E2B
    ],
)
def test_blocks_of_one_size_waste_little_on_published_layer_patterns(spec):
    lengths = [min(group.window or 8192, 8192) for group in spec.groups]
    needed = sum(n * group.num_bytes for n, group in zip(lengths, spec.groups, strict=True))
    assert sum(lengths) * spec.block_bytes(1) <= 1.1 * needed
    assert len(spec.windows) <= 12 and spec.windows[0] is None


def test_unlike_layers_with_one_window_share_a_table():
    """An EAGLE-3 drafter may have other heads than its model."""
    sizes = [(8, 128)] * 32 + [(2, 64)]
    layers = (CacheGroup(key_value_planes(*s, "float16"), None, (i,)) for i, s in enumerate(sizes))
    spec = CacheSpec.arrange(tuple(layers))
    assert (spec.windows, spec.block_bytes(1)) == ((None,), spec.bytes_per_token)


def test_the_groups_do_not_depend_on_the_dtype():
    specs = [arrange("wwwwwf" * 4, dtype, full=(1, 64)) for dtype in ("float32", "int8")]
    first, second = ([(group.layers, group.table) for group in spec.groups] for spec in specs)
    assert first == second


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_no_two_planes_of_a_draft_model_share_a_byte(kernels, dtype):
    spec = arrange("wwsf", dtype, (2, 6), (3, 4)).in_first_table()
    pool = KVPool(kernels, spec, replace(LIMITS, block_size=5, state_blocks=2), 7)
    planes = [plane for cache in pool.caches for plane in cache.planes.values()]
    for value, plane in enumerate(planes):
        plane.fill_(value)
    assert all((plane == value).all() for value, plane in enumerate(planes))
    assert sum(plane.nbytes for plane in planes) == 7 * 5 * spec.bytes_per_token


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_blocks_come_back_from_the_host_tier_and_touch_no_other(kernels):
    pool = KVPool(kernels, arrange("wf"), replace(LIMITS, num_host_blocks=3), 6)
    before = pool.memory.random_().clone()
    pool.copy(StoreKV(1, (4, 1), (0, 2)))
    pool.memory.zero_()
    pool.copy(RestoreKV(2, (0, 5), (2, 0)))
    assert pool.memory[[0, 5]].equal(before[[1, 4]])
    assert not pool.memory[1:5].any()
