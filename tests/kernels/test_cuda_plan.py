"""The lists of work that the kernels get, and the buckets of CUDA graphs that must hold them."""

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.kernels.cuda import plan
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.steps import Batch, Cache

H100 = DeviceInfo(capability=90, num_multiprocessors=132, shared_memory=227 << 10)
BLOCK_SIZE, STATE_BLOCKS = 1024, 3

cached = st.integers(0, 300) | st.integers(0, 130_000)
slices = st.lists(
    st.tuples(cached, st.integers(1, 5) | st.integers(1, 400), st.integers(0, 4)),
    min_size=1,
    max_size=150,
)
cards = st.sampled_from([H100, replace(H100, is_deterministic=True)])


def plan_for(slices, num_kv_heads, card=H100):
    num_cached, num_new, adapters = np.array(slices, np.int32).T
    states = np.zeros((len(slices), STATE_BLOCKS), np.int32)
    batch = Batch(
        tokens=np.zeros(num_new.sum(), np.int32),
        row_starts=np.array([0, *num_new.cumsum()], np.int32),
        lengths=num_cached + num_new,
        block_tables=np.zeros((1, len(slices), 128), np.int32),
        logit_rows=np.arange(len(slices), dtype=np.int32),
        state_sources=states,
        state_rows=num_new.cumsum() - 1,
        state_targets=states,
        adapters=adapters,
    )
    cache = Cache({"keys": torch.empty(1, 1, BLOCK_SIZE, num_kv_heads, 2)})
    return batch, plan.Planner([cache], torch.empty(1, 4), card)


@settings(deadline=None)
@given(slices, st.sampled_from([1, 8, 40]), cards)
def test_a_bucket_fits_any_context_lengths(slices, num_kv_heads, card):
    batch, planner = plan_for(slices, num_kv_heads, card)
    sizes = planner.size_lists(plan.Bucket.of(batch), STATE_BLOCKS)
    needs = plan.exact_sizes(planner.list_work(batch))
    assert needs.keys() == sizes.keys()
    assert all(need <= sizes[name] for name, need in needs.items())


@settings(deadline=None)
@given(slices, cards)
def test_each_row_is_in_one_tile_or_one_set_of_parts(slices, card):
    batch, planner = plan_for(slices, 8, card)
    lists = planner.list_work(batch)
    work = np.concatenate([lists["tiles"].ravel(), lists["parts"]]).reshape(-1, plan.WORK_FIELDS)
    covered = sorted(
        (row + i, position + i)
        for row, num_rows, position, _, part, _ in work.tolist()
        if part == 0
        for i in range(num_rows)
    )
    assert covered == list(enumerate(lists["positions"].tolist()))


def test_one_long_context_among_short_ones_is_spread_over_the_card():
    batch, planner = plan_for([(100, 1, 0)] * 127 + [(120_000, 1, 0)], 8)
    ((row, _, num_parts),) = planner.list_work(batch)["merges"].reshape(-1, plan.MERGE_FIELDS)
    assert row == 127 and num_parts * 8 > H100.num_multiprocessors
