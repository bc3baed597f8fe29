"""KV leaves one pool and enters another, whatever their blocks."""

import pytest
import torch

from baton.kernels.interface import Cache
from baton.runner.pool import KVPool

LAYERS, HEADS, HEAD_DIM = 2, 3, 4


def new_pool(block_size, dtype, fill):
    shape = (LAYERS, 12, block_size, HEADS, HEAD_DIM)
    return KVPool(Cache(fill(shape).to(dtype), fill(shape).to(dtype)))


def by_token(pool, blocks):
    """[keys | values, layer, token, head, element]"""
    return torch.stack([pool.cache.keys, pool.cache.values])[:, :, list(blocks)].flatten(2, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (4, 5), (5, 15), (3, 19)])
def test_a_range_moves_between_block_sizes_and_touches_nothing_else(dtype, start, end):
    source, source_blocks = new_pool(5, dtype, torch.randn), (7, 0, 11, 3)
    target, target_blocks = new_pool(3, dtype, torch.zeros), (9, 1, 4, 0, 10, 2, 6)
    expected = by_token(source, source_blocks)[:, :, start:end]

    payload = source.read(source_blocks, start, end)
    assert len(payload) == (end - start) * source.bytes_per_token
    assert torch.equal(torch.frombuffer(payload, dtype=dtype), expected.flatten())

    target.write(target_blocks, start, end, payload)
    assert torch.equal(by_token(target, target_blocks)[:, :, start:end], expected)
    assert by_token(target, range(12)).count_nonzero() == expected.count_nonzero()


def test_bytes_that_were_read_outlive_their_blocks_and_later_reads():
    pool = new_pool(4, torch.float16, torch.randn)
    payload = pool.read((2,), 0, 4)
    before = bytes(payload)
    pool.cache.keys.zero_()
    assert bytes(pool.read((2,), 0, 4)) != before
    assert bytes(payload) == before
