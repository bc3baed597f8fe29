"""The C kernels' paged attention."""

import random
from itertools import accumulate

import numpy as np
import pytest
import torch

from baton.kernels.cpu import CpuKernels, instruction_sets
from baton.kernels.interface import Heads, Norm
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch
from tests.kernels.caches import new_cache

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
LAYER = 1

# Heads, KV heads, head_dim, window, whether there are sinks and norms on queries and keys.
SHAPES = [
    (9, 3, 64, None, False),
    (4, 2, 16, 300, False),
    (2, 2, 2, None, True),
    (7, 1, 38, 21, True),
    (11, 1, 24, 1, False),
    (1, 1, 130, 3, False),
]


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)  # Torch's threads spin: on a busy machine that costs minutes.
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def make_attention(num_heads, num_kv_heads, head_dim, window, has_norms):
    norms = [Norm(torch.rand(head_dim) + 0.5, eps) if has_norms else None for eps in (0.1, 0.3)]
    sinks = 3 * torch.randn(num_heads) if has_norms else None
    return Heads(num_heads, num_kv_heads, head_dim, 0.8 * head_dim**-0.5, window, *norms, sinks)


def random_sequences(attention, lengths):
    width = (attention.num_heads + 2 * attention.num_kv_heads) * attention.head_dim
    return [torch.randn(length, width) for length in lengths]


def make_batch(starts, ends, tables):
    row_starts = [0, *accumulate(end - start for start, end in zip(starts, ends, strict=True))]
    arrays = [[0] * row_starts[-1], row_starts, ends, [tables], []]
    return Batch(*(np.array(values, np.int32) for values in arrays))


def attend_in_steps(kernels, attention, sequences, dtype, block_size, chunks, seed=0, turn=1.0):
    """Every row's output and the cached K and V, from steps with chunks of the given sizes.

    `turn` is the share of each head that rotates.
    """
    draw = random.Random(seed)
    width = -(-max(map(len, sequences)) // block_size)
    num_blocks = len(sequences) * width
    tables = np.reshape(draw.sample(range(num_blocks), num_blocks), (-1, width))
    shape = (2, num_blocks, block_size, attention.num_kv_heads, attention.head_dim)
    cache = new_cache(kernels, shape, dtype)
    floats = [plane for plane in cache.planes.values() if plane.is_floating_point()]
    for plane in floats:
        plane.fill_(torch.nan)
    frequencies = 0.7 ** torch.arange(int(turn * attention.head_dim) // 2)
    outputs, done = [[] for _ in sequences], [0] * len(sequences)
    while live := [i for i, sequence in enumerate(sequences) if done[i] < len(sequence)]:
        draw.shuffle(live)
        starts = [done[i] for i in live]
        for i in live:
            done[i] = min(done[i] + draw.choice(chunks), len(sequences[i]))
        ends = [done[i] for i in live]
        is_used = np.arange(width) * block_size < np.array(ends)[:, None]
        batch = make_batch(starts, ends, np.where(is_used, tables[live], -(2**31)))
        qkv = torch.cat([sequences[i][s:e] for i, s, e in zip(live, starts, ends, strict=True)])
        plan = kernels.plan(batch, cache)
        angles = plan.positions[:, None] * frequencies
        rotation = kernels.cos_sin(angles) if len(frequencies) else None
        out = kernels.attend(qkv, attention, rotation, plan, LAYER)
        for i, rows in zip(live, out.split(np.diff(batch.row_starts).tolist()), strict=True):
            outputs[i].append(rows.clone())
    assert all(plane[0].isnan().all() for plane in floats), "wrote the wrong layer"
    keys, values = (
        torch.cat([half[t].flatten(0, 1)[:n] for t, n in zip(tables, done, strict=True)])
        for half in (cache.keys[LAYER], cache.values[LAYER])
    )
    return torch.cat([rows for output in outputs for rows in output]), keys, values


@pytest.mark.parametrize("block_size", [1, 5, 16, 48])
@pytest.mark.parametrize("shape", SHAPES)
def test_mixed_batches_match_the_reference(kernels, shape, block_size):
    attention = make_attention(*shape)
    sequences = random_sequences(attention, [1, 37, 530])
    arguments = attention, sequences, torch.float32, block_size, [1, 1, 7, 150]
    torch.testing.assert_close(
        attend_in_steps(kernels, *arguments), attend_in_steps(REFERENCE, *arguments)
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_heads_that_rotate_in_part_match_the_reference(kernels, shape):
    attention = make_attention(*shape)
    arguments = attention, random_sequences(attention, [3, 70]), torch.float32, 16, [1, 33]
    torch.testing.assert_close(
        attend_in_steps(kernels, *arguments, turn=0.5),
        attend_in_steps(REFERENCE, *arguments, turn=0.5),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_narrow_cache_matches_the_reference(kernels, shape, dtype):
    # With norms, a last-bit difference before rounding could become a 16-bit one after it.
    attention = make_attention(*shape[:-1], has_norms=False)
    arguments = attention, random_sequences(attention, [20, 290]), dtype, 16, [1, 90]
    torch.testing.assert_close(
        attend_in_steps(kernels, *arguments, turn=0), attend_in_steps(REFERENCE, *arguments, turn=0)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_has_the_same_bits_whatever_the_batch_chunks_blocks_and_threads(
    kernels, shape, dtype
):
    attention = make_attention(*shape)
    sequences = random_sequences(attention, [600, 3, 70])
    alone = attend_in_steps(kernels, attention, sequences[:1], dtype, 16, [600])
    variants = [(16, [1]), (1, [2, 3, 64]), (7, [1, 255, 17]), (24, [5, 100]), (1000, [1, 257])]
    for seed, (block_size, chunks) in enumerate(variants):
        other = CpuKernels(1 + seed, kernels.name.removeprefix("cpu-"))
        together = attend_in_steps(other, attention, sequences, dtype, block_size, chunks, seed)
        for actual, expected in zip(together, alone, strict=True):
            assert torch.equal(actual[:600], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_lone_stream_on_many_threads_has_the_bits_of_one_thread(kernels, shape, dtype):
    attention = make_attention(*shape)
    arguments = attention, random_sequences(attention, [800]), dtype, 16, [1, 1, 1, 2, 150]
    one, many = (CpuKernels(count, kernels.name.removeprefix("cpu-")) for count in (1, 16))
    assert torch.equal(attend_in_steps(many, *arguments)[0], attend_in_steps(one, *arguments)[0])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_spoils_only_the_rows_that_see_it(kernels, poison):
    attention = make_attention(1, 1, 16, 5, False)
    (sequence,) = random_sequences(attention, [30])
    sequence[11] = poison
    out, _, _ = attend_in_steps(kernels, attention, [sequence], torch.float32, 16, [30])
    assert out.isnan().any(dim=1).nonzero().flatten().tolist() == [11, 12, 13, 14, 15]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_to_nearest_even_and_float16_saturates(kernels, dtype):
    exact = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    ties = exact / 2 + exact.roll(1) / 2
    values = torch.cat([exact, ties, ties.nextafter(exact), exact * 3]).view(-1, 1024)
    attention = make_attention(1, 1, 1024, 1, False)
    _, _, cached = attend_in_steps(kernels, attention, [values.repeat(1, 3)], dtype, 16, [256])
    expected = values.clamp(-65504, 65504) if dtype == torch.float16 else values
    torch.testing.assert_close(cached[:, 0], expected.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_blocks_beyond_4_gib_are_addressed(kernels):
    attention = make_attention(1, 1, 64, None, False)
    num_blocks = (4 << 30) // (2 * 16 * 64 * 4) + 2
    cache = new_cache(kernels, (1, num_blocks, 16, 1, 64), torch.float32)
    (qkv,) = random_sequences(attention, [16])
    plan = kernels.plan(make_batch([0], [16], [[num_blocks - 1]]), cache)
    out = kernels.attend(qkv.clone(), attention, None, plan, 0)
    assert torch.equal(cache.values[0, -1, :, 0], qkv[:, 128:])
    assert torch.equal(out[0], qkv[0, 128:])
