"""The C kernels for recurrent state match the reference, and keep their bits in any step."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch

from baton.kernels.cpu import CpuKernels
from baton.kernels.cpu._native import instruction_sets
from baton.kernels.interface import Convolution, Norm, Recurrence
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
OFFSET, LENGTHS = 28, [37, 1, 12]
# Heads, key heads, key_dim and value_dim. The sizes leave remainders of every vector and strip.
SHAPES = [(4, 2, 6, 5), (2, 1, 16, 150), (3, 3, 128, 128)]


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def make_layer(shape, is_delta):
    num_heads, num_key_heads, key_dim, value_dim = shape
    channels = 2 * num_key_heads * key_dim + num_heads * value_dim
    convolution = Convolution(torch.randn(4, channels) / 2, torch.randn(channels), True, OFFSET)
    recurrence = Recurrence(
        num_heads=num_heads,
        num_key_heads=num_key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        rate=torch.rand(num_heads) / 4,
        step_bias=torch.randn(num_heads),
        step_limits=(0.2, 1.5),
        skip=None if is_delta else torch.randn(num_heads),
        norm=Norm(torch.rand(value_dim) + 0.5, 0.01) if is_delta else None,
        offset=OFFSET + 12 * channels,
    )
    width = channels + num_heads * (value_dim + 1 + is_delta)
    return convolution, recurrence, [torch.randn(length, width) for length in LENGTHS]


def run_in_steps(kernels, layer, block_bytes, chunks, num_drafts=0):
    """Each step ends with drafts of NaN, and its state moves to the sequence's other blocks."""
    convolution, recurrence, sequences = layer
    heads = recurrence.num_heads * recurrence.key_dim * recurrence.value_dim
    width, draw = -(-(recurrence.offset + 4 * heads) // block_bytes), random.Random(0)
    count = 2 * len(sequences) * width
    tables = np.int32(draw.sample(range(count), count)).reshape(len(sequences), 2, width)
    memory = kernels.new_memory(count, block_bytes).fill_(255)
    outputs, done = [[] for _ in sequences], [0] * len(sequences)
    while live := [i for i, sequence in enumerate(sequences) if done[i] < len(sequence)]:
        draw.shuffle(live)
        parts = [sequences[i][done[i] :][: draw.choice(chunks)] for i in live]
        drafts = torch.full((num_drafts, sequences[0].shape[1]), torch.nan)
        x = torch.cat([rows for part in parts for rows in (part, drafts)])
        starts = np.int32([0, *accumulate(len(part) + num_drafts for part in parts)])
        lengths = np.int32([done[i] for i in live]) + np.diff(starts)
        saves = tables[live, 0], starts[1:] - 1 - num_drafts, tables[live, 1]
        batch = Batch(np.zeros(len(x), np.int32), starts, lengths, tables, starts[:0], *saves)
        plan = kernels.plan_state(batch, memory)
        y = kernels.scan(kernels.convolve(x, convolution, plan), x, recurrence, plan)
        tables[live] = tables[live, ::-1]
        for i, part, start in zip(live, parts, starts, strict=False):
            outputs[i].append(y[start : start + len(part)].clone())
            done[i] += len(part)
    return torch.cat([part for output in outputs for part in output])


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_output_matches_the_reference_and_keeps_its_bits(kernels, shape, is_delta):
    layer = make_layer(shape, is_delta)
    whole = run_in_steps(kernels, layer, 1 << 20, [100])
    expected = run_in_steps(REFERENCE, layer, 1000, [1, 9], num_drafts=1)
    torch.testing.assert_close(whole, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())
    assert run_in_steps(kernels, layer, 1004, [1, 2, 7]).equal(whole)
    assert run_in_steps(kernels, layer, 52, [3], num_drafts=2).equal(whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_sources": [[0, 4]]}, "no block 4"),
        ({"state_targets": [[-1, 0]]}, "no block -1"),
        ({"state_sources": [[0]], "state_targets": [[1]]}, "blocks are too few"),
        ({"state_targets": [[1]]}, "has size 1 in dimension 1"),
        (
            {"state_rows": [1, 0], "save_starts": [0, 2], "state_targets": [[0, 1]] * 2},
            "must not fall",
        ),
        ({"row_starts": [0, 3]}, "x has size 2"),
    ],
)
def test_a_bad_batch_is_refused(changes, message):
    fields = {"tokens": [0, 0], "row_starts": [0, 2], "lengths": [5], "block_tables": []}
    fields |= {"logit_rows": [], "state_sources": [[0, 1]], "state_rows": [1]}
    fields |= {"state_targets": [[2, 3]]}
    batch = Batch(**{name: np.int32(values) for name, values in fields.items()})
    kernels, convolution = CpuKernels(1), Convolution(torch.ones(4, 8), torch.ones(8), False, 0)
    plan = kernels.plan_state(batch, kernels.new_memory(4, 64))
    kernels.convolve(torch.ones(2, 8), convolution, plan)
    bad = replace(plan, **{name: torch.tensor(v, dtype=torch.int32) for name, v in changes.items()})
    with pytest.raises(ValueError, match=message):
        kernels.convolve(torch.ones(2, 8), convolution, bad)
