"""The lists of work that the kernels get, and the buckets of CUDA graphs that must hold them."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kernels.cuda import plan
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.steps import Batch, Cache

H100 = DeviceInfo(capability=90, num_multiprocessors=132, shared_memory=227 << 10)
BLOCK_SIZE = 1024

cached = st.integers(0, 300) | st.integers(0, 130_000)
slices = st.lists(
    st.tuples(cached, st.integers(1, 5) | st.integers(1, 400)), min_size=1, max_size=150
)


def list_work(slices, num_kv_heads):
    num_cached, num_new = np.array(slices, np.int32).T
    batch = Batch(
        tokens=np.zeros(num_new.sum(), np.int32),
        row_starts=np.array([0, *num_new.cumsum()], np.int32),
        lengths=num_cached + num_new,
        block_tables=np.zeros((1, len(slices), 128), np.int32),
        logit_rows=np.arange(len(slices), dtype=np.int32),
    )
    cache = Cache({"keys": torch.empty(1, 1, BLOCK_SIZE, num_kv_heads, 2)})
    return plan.list_work(batch, cache, H100), cache


@settings(deadline=None)
@given(slices, st.sampled_from([1, 8, 40]))
def test_a_bucket_fits_any_context_lengths(slices, num_kv_heads):
    lists, cache = list_work(slices, num_kv_heads)
    decodes = [num_new for _, num_new in slices if num_new <= plan.DECODE_ROWS]
    num_chunks = len(slices) - len(decodes)
    bucket = plan.bucket_for(len(lists.tokens), sum(decodes) + num_chunks, num_chunks, cache, H100)
    assert all(need <= size for need, size in zip(plan.exact_sizes(lists), bucket, strict=True))


@settings(deadline=None)
@given(slices)
def test_each_row_is_in_one_tile_or_one_set_of_parts(slices):
    lists, _ = list_work(slices, 8)
    work = np.concatenate([lists.tiles.ravel(), lists.parts]).reshape(-1, plan.WORK_FIELDS)
    covered = sorted(
        (row + i, position + i)
        for row, num_rows, position, _, part, _ in work.tolist()
        if part == 0
        for i in range(num_rows)
    )
    assert covered == list(enumerate(lists.positions.tolist()))


def test_one_long_context_among_short_ones_is_spread_over_the_card():
    lists, _ = list_work([(100, 1)] * 127 + [(120_000, 1)], 8)
    ((row, _, num_parts),) = lists.merges.reshape(-1, plan.MERGE_FIELDS)
    assert row == 127 and num_parts * 8 > H100.num_multiprocessors
