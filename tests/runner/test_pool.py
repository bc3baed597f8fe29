"""KV leaves one pool and enters another, whatever their blocks."""

import pytest
import torch

from baton.cache_spec import CacheGroup, CacheSpec, Plane, key_value_planes
from baton.kernels.reference import ReferenceKernels
from baton.runner.pool import KVPool

KERNELS = ReferenceKernels(torch.device("cpu"), torch.float32)


def new_pool(block_size, dtype, fill):
    """Two groups, of which one has planes of other shapes and dtypes than keys and values."""
    planes = key_value_planes(3, 4, str(dtype).removeprefix("torch."))
    others = Plane("latent", (6,), "float16", is_sharded=False), Plane("scale", (3, 1), "float32")
    spec = CacheSpec((CacheGroup(planes, None, (0, 2)), CacheGroup(others, 5, (1,))))
    pool = KVPool(spec, [KERNELS.new_cache(group, 12, block_size) for group in spec.groups])
    for plane in pool.planes:
        plane.copy_(fill(plane.shape))
    return pool


def by_token(pool, blocks, start=0, end=None):
    """The bytes of each plane in turn, as [layer, token, element]."""
    ranges = (plane[:, list(blocks)].flatten(1, 2)[:, start:end] for plane in pool.planes)
    return torch.cat([part.flatten().view(torch.uint8) for part in ranges])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (4, 5), (5, 15), (3, 19)])
def test_a_range_moves_between_block_sizes_and_touches_nothing_else(dtype, start, end):
    source, source_blocks = new_pool(5, dtype, torch.randn), (7, 0, 11, 3)
    target, target_blocks = new_pool(3, dtype, torch.zeros), (9, 1, 4, 0, 10, 2, 6)
    expected = by_token(source, source_blocks, start, end)

    payload = source.read(source_blocks, start, end)
    assert len(payload) == (end - start) * source.spec.bytes_per_token
    assert torch.equal(torch.frombuffer(payload, dtype=torch.uint8), expected)

    target.write(target_blocks, start, end, payload)
    assert torch.equal(by_token(target, target_blocks, start, end), expected)
    assert by_token(target, range(12)).count_nonzero() == expected.count_nonzero()


def test_bytes_that_were_read_outlive_their_blocks_and_later_reads():
    pool = new_pool(4, torch.float16, torch.randn)
    payload = pool.read((2,), 0, 4)
    before = bytes(payload)
    pool.planes[0].zero_()
    assert bytes(pool.read((2,), 0, 4)) != before
    assert bytes(payload) == before
