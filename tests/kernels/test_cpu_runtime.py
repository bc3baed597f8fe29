"""What surrounds the C kernels: argument checks, threads and memory."""

import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from baton.kernels.cpu import CpuKernels, instruction_sets
from baton.kernels.interface import Heads, Norm, SamplingParams
from baton.kernels.options import SILU
from baton.kernels.steps import Batch, Cache
from tests.kernels.caches import new_cache

ATTENTION = Heads(4, 2, 8, 1.0)
CACHE_SHAPE = (2, 3, 4, 2, 8)
NORM = Norm(torch.ones(8), 1e-5)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def kernels():
    return CpuKernels(2)


def make_plan(kernels, cache=None, **changes):
    fields = {"tokens": [0, 1], "row_starts": [0, 2], "lengths": [6], "block_tables": [[2, 0]]}
    fields |= {"logit_rows": [1], **changes}
    fields["block_tables"] = [fields["block_tables"]]
    batch = Batch(**{name: np.array(values, np.int32) for name, values in fields.items()})
    cache = cache or new_cache(kernels, CACHE_SHAPE, torch.float16)
    return kernels.plan(batch, cache)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_tables": [[2, 3]]}, "no block 3"),
        ({"block_tables": [[-1, 0]]}, "no block -1"),
        ({"block_tables": [[0, 1], [0, 1]]}, "block_tables has size 2"),
        ({"lengths": [9]}, "too short"),
        ({"lengths": [1]}, "cannot have 2 rows"),
        ({"row_starts": [0, -1]}, "cannot have -1 rows"),
        ({"row_starts": [1, 2]}, "begin with 0"),
        ({"row_starts": [0]}, "row_starts has size 1"),
        ({"cache": Cache({"keys": torch.empty(CACHE_SHAPE)})}, "view_cache"),
    ],
)
def test_a_bad_batch_is_refused(kernels, changes, message):
    with pytest.raises(ValueError, match=message):
        make_plan(kernels, **changes)


def test_a_cache_with_too_little_memory_is_refused(kernels):
    cache = new_cache(kernels, CACHE_SHAPE, torch.float16)
    with pytest.raises(ValueError, match="too small"):
        make_plan(kernels, replace(cache, memory=cache.memory[:-1]))


@pytest.mark.parametrize("token", [-1, 5])
def test_a_token_outside_the_vocabulary_is_refused(kernels, token):
    with pytest.raises(ValueError, match=f"no token {token}"):
        kernels.embed(kernels.pack(torch.ones(5, 8)), make_plan(kernels, tokens=[0, token]).tokens)


@pytest.mark.parametrize(
    ("shape", "layer", "changes", "message"),
    [
        ((3, 64), 0, {}, "qkv has size 3"),
        ((2, 56), 0, {}, "qkv has size 56"),
        ((2, 64), 2, {}, "no layer 2"),
        ((2, 64), -1, {}, "no layer -1"),
        ((2, 64), 0, {"head_dim": 16}, "not made for"),
        ((2, 64), 0, {"num_kv_heads": 4}, "not made for"),
        ((2, 56), 0, {"num_heads": 3}, "cannot share"),
        ((2, 64), 0, {"window": 0}, "window"),
        ((2, 64), 0, {"k_norm": Norm(torch.ones(7), 0.0)}, "norm has size 7"),
        ((2, 64), 0, {"sinks": torch.ones(2)}, "sinks has size 2"),
    ],
)
def test_attention_that_does_not_fit_the_plan_is_refused(kernels, shape, layer, changes, message):
    with pytest.raises(ValueError, match=message):
        kernels.attend(
            torch.ones(shape), replace(ATTENTION, **changes), None, make_plan(kernels), layer
        )


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 8), "rotation has size 3"), ((2, 10), "cannot turn"), ((2, 3), "cannot turn")],
)
def test_a_rotation_that_does_not_fit_the_heads_is_refused(kernels, shape, message):
    with pytest.raises(ValueError, match=message):
        kernels.attend(torch.ones(2, 64), ATTENTION, torch.ones(shape), make_plan(kernels), 0)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 7), "x has size 7"),
        (torch.ones(16), "1 dimensions"),
        (torch.ones(2, 8).half(), "type 'e'"),
        (torch.ones(8, 2).T, "contiguous"),
    ],
)
def test_activations_that_do_not_fit_the_matrix_are_refused(kernels, x, message):
    with pytest.raises(ValueError, match=message):
        kernels.linear(x, kernels.pack(torch.ones(8, 8)))


def test_a_product_that_would_overwrite_its_input_or_lacks_a_gate_is_refused(kernels):
    matrix = kernels.pack(torch.ones(8, 8))
    with pytest.raises(ValueError, match="overlap"):
        kernels.linear(kernels.linear(torch.ones(2, 8), matrix), matrix)
    with pytest.raises(ValueError, match="Only a gated matrix"):
        kernels.linear(torch.ones(2, 8), matrix, SILU)


@pytest.mark.parametrize(
    ("x", "addend", "message"),
    [
        ((2, 7), (2, 7), "norm has size 8"),
        ((2, 8), (1, 8), "addend has size 1"),
        ((2, 8), (2, 7), "size 7"),
    ],
)
def test_rows_that_do_not_fit_the_norm_are_refused(kernels, x, addend, message):
    with pytest.raises(ValueError, match=message):
        kernels.add_normalize(torch.ones(x), torch.ones(addend), NORM)


@pytest.mark.parametrize(
    ("gate", "up", "bias", "message"),
    [
        (torch.ones(4, 8), torch.ones(3, 8), None, "weight has size 3"),
        (torch.ones(4, 8), torch.ones(4, 8), torch.ones(4), "bias has size 4"),
        (torch.ones(4, 0), torch.ones(4, 0), None, "empty"),
        (torch.ones(4, 8).half(), torch.ones(4, 8).bfloat16(), None, "up projection"),
        (torch.ones(4, 8).double(), torch.ones(4, 8).double(), None, "float64"),
    ],
)
def test_bad_weights_are_refused(kernels, gate, up, bias, message):
    with pytest.raises(ValueError, match=message):
        kernels.pack_gated(gate, up, bias)


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs two instruction sets")
def test_a_matrix_packed_for_another_instruction_set_is_refused(kernels):
    matrix = CpuKernels(1, "generic").pack(torch.ones(8, 8))
    with pytest.raises(ValueError, match="packed for generic"):
        kernels.linear(torch.ones(1, 8), matrix)


@pytest.mark.parametrize(
    ("num_rows", "temperature", "top_k", "top_p", "message"),
    [
        (2, 1, 1, 1, "temperature has size 1"),
        (1, np.nan, 1, 1, "temperature nan"),
        (1, 1, 0, 1, "top_k 0"),
        (1, 1, 1, 0, "top_p 0"),
    ],
)
def test_bad_params_are_refused(kernels, num_rows, temperature, top_k, top_p, message):
    keys = np.zeros((1, 2), np.uint32)
    params = SamplingParams(np.float32([temperature]), np.int32([top_k]), np.float32([top_p]), keys)
    with pytest.raises(ValueError, match=message):
        kernels.sample(torch.ones(num_rows, 5), params)


def test_impossible_threads_and_instruction_sets_are_refused():
    with pytest.raises(ValueError, match="threads, not 0"):
        CpuKernels(0)
    with pytest.raises(ValueError, match="cannot run mmx"):
        CpuKernels(1, "mmx")


def count_to(kernels, num_calls):
    """An item of work that is lost or done twice leaves a wrong count."""
    counts, ones = torch.zeros(200, 8), torch.ones(200, 8)
    for _ in range(num_calls):
        kernels.add_normalize(counts, ones, NORM)
    return counts.unique().tolist()


def test_each_item_is_done_once_among_pools_with_more_threads_than_cores():
    pools = [CpuKernels(num_threads) for num_threads in (2, 5, 2 * os.cpu_count() + 1)]
    with ThreadPoolExecutor(len(pools)) as callers:
        assert list(callers.map(count_to, pools, [2000] * 3)) == [[2000]] * 3


def eventually(condition):
    """Waits until `condition` holds; the suite's timeout catches one that never does."""
    while not condition():
        time.sleep(0.01)


@linux_only
def test_idle_threads_sleep_and_end_with_their_kernels():
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    kernels = CpuKernels(3)
    threads = set(tasks.iterdir()) - before
    assert len(threads) == 2
    count_to(kernels, 10)
    eventually(lambda: all("(sleeping)" in (t / "status").read_text() for t in threads))
    del kernels
    eventually(lambda: not any(thread.exists() for thread in threads))


def test_neither_weights_nor_activations_are_kept_alive(kernels):
    sources = [np.ones((8, 8), np.float32), np.ones((1, 8), np.float32)]
    matrix = kernels.pack(torch.from_numpy(sources[0]))
    kernels.linear(torch.from_numpy(sources[1]), matrix)
    references = [weakref.ref(source) for source in sources]
    del sources
    assert [reference() for reference in references] == [None, None]


def test_a_new_cache_takes_no_memory_until_it_is_used(kernels):
    before = psutil.Process().memory_info().rss
    cache = new_cache(kernels, (4, 32768, 16, 2, 64), torch.float16)
    assert psutil.Process().memory_info().rss - before < cache.keys.nbytes / 10


def test_a_call_keeps_no_tensor_of_its_caller_alive():
    kernels = CpuKernels(1)
    matrix, norm = kernels.pack(torch.ones(8, 8)), Norm(torch.ones(8), 1e-5)
    x, addend = torch.ones(2, 8), torch.ones(2, 8)
    kernels.linear(x, matrix)
    kernels.add_normalize(x, addend, norm)
    references = [weakref.ref(x), weakref.ref(addend)]
    del x, addend
    assert [reference() for reference in references] == [None, None]
