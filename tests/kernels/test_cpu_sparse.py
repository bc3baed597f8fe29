"""The C kernels for sparse attention against the reference, on each instruction set."""

import numpy as np
import pytest
import torch

from baton.cache_spec import CacheSpec, entry_group
from baton.kernels import sparse
from baton.kernels.cpu import CpuKernels
from baton.kernels.cpu._native import instruction_sets
from baton.kernels.steps import Batch, Entries
from baton.runner.pool import KVPool
from tests.steps import LIMITS

ROW_STARTS, LENGTHS = [0, 1, 41, 44], [300, 40, 133]


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def random_entries(kernels, dtype, width, ratio):
    """Whatever lies beyond a sequence's complete entries is NaN."""
    spec = CacheSpec.arrange(
        tuple(entry_group("some", width, dtype, i, ratio=ratio) for i in (0, 1))
    )
    pool = KVPool(kernels, spec, LIMITS, 60)
    pool.memory.fill_(255)
    tables = np.random.default_rng(0).permutation(60).astype(np.int32).reshape(1, 3, 20)
    tokens = np.zeros(ROW_STARTS[-1], np.int32)
    batch = Batch(tokens, np.int32(ROW_STARTS), np.int32(LENGTHS), tables, tokens[:0])
    entries = Entries(*kernels.plan_pass(batch, pool.caches).plans, 1, width, ratio)
    for table, length in zip(tables[0], LENGTHS, strict=True):
        blocks, places = np.divmod(np.arange(length // ratio), 16 // ratio)
        entries.pages[table[blocks], places] = torch.randn(len(blocks), width).to(entries.pages)
    return entries


CASES = pytest.mark.parametrize(
    ("dtype", "num_heads", "width", "ratio"),
    [("float32", 3, 10, 4), ("float16", 64, 128, 1), ("bfloat16", 17, 37, 8)],
)


@CASES
def test_the_indexer_chooses_as_the_reference_does(kernels, dtype, num_heads, width, ratio):
    keys = random_entries(kernels, dtype, width, ratio)
    arguments = torch.randn(44, num_heads, width), torch.randn(44, num_heads), keys
    ids = kernels.choose_entries(*arguments, keys.num_complete, 9)
    assert ids.equal(sparse.choose_entries(*arguments, keys.num_complete, 9))
    assert (ids >= 0).sum(dim=1).equal(keys.num_complete.clamp(max=9))


def test_ties_go_to_the_lower_ids_and_nan_still_gives_valid_ones(kernels):
    keys, weights = random_entries(kernels, "float32", 8, 1), torch.randn(44, 2)
    for value in (0.0, torch.nan):
        ids = kernels.choose_entries(
            torch.full((44, 2, 8), value), weights, keys, keys.num_complete, 3
        )
        assert ids[0].tolist() == [0, 1, 2]


@CASES
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_matches_the_reference_whatever_the_padding(
    kernels, dtype, num_heads, width, ratio, has_sinks
):
    recent, pooled = (random_entries(kernels, dtype, width, own) for own in (1, ratio))
    queries, sinks = (
        torch.randn(44, num_heads, width),
        torch.randn(num_heads) if has_sinks else None,
    )

    def attend(function, padding):
        ids = pooled.newest(pooled.most_complete + padding)
        return function(queries, [(recent, recent.newest(11)), (pooled, ids)], 0.3, sinks).clone()

    mixed = attend(kernels.attend_chosen, 0)
    torch.testing.assert_close(mixed, attend(sparse.attend_chosen, 0), atol=2e-5, rtol=0)
    assert mixed.equal(attend(kernels.attend_chosen, 5))


def test_ids_and_blocks_beyond_the_cache_are_refused(kernels):
    entries, queries = random_entries(kernels, "float16", 8, 1), torch.randn(44, 2, 8)
    with pytest.raises(ValueError, match="too short"):
        kernels.attend_chosen(queries, [(entries, entries.newest(2) + 21)], 1.0, None)
    with pytest.raises(ValueError, match="too short"):
        kernels.choose_entries(queries, torch.ones(44, 2), entries, entries.num_complete + 21, 2)
    entries.plan.tables[1, 3] = 60
    with pytest.raises(ValueError, match="no block 60"):
        kernels.attend_chosen(queries, [(entries, entries.newest(2))], 1.0, None)
