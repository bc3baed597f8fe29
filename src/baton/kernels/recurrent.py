"""The reference for the kernels with recurrent state, one token at a time in plain torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Convolution, Recurrence
from baton.kernels.steps import StatePlan

LENGTH_EPS = 1e-6

_Step = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""Takes a state through a row, and gives the new state and the row's output."""


def convolve(x: Tensor, convolution: Convolution, plan: StatePlan) -> Tensor:
    taps, channels = convolution.weight.shape

    def step(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier, x[row, :channels, None].float()], dim=1)
        return inputs[:, 1:], (inputs * convolution.weight.T).sum(dim=1)

    y = _run(plan, convolution.offset, (channels, taps - 1), step) + convolution.bias
    return (functional.silu(y) if convolution.has_silu else y).to(x.dtype)


def scan(qkv: Tensor, x: Tensor, recurrence: Recurrence, plan: StatePlan) -> Tensor:
    heads, key_dim, value_dim = recurrence.num_heads, recurrence.key_dim, recurrence.value_dim
    key_width, norm, skip = recurrence.num_key_heads * key_dim, recurrence.norm, recurrence.skip
    q, k, v = qkv.float().split([key_width, key_width, heads * value_dim], dim=1)
    group = heads // recurrence.num_key_heads
    q, k = (t.unflatten(1, (-1, key_dim)).repeat_interleave(group, dim=1) for t in (q, k))
    v, sizes = v.unflatten(1, (heads, -1)), [heads * value_dim, heads if norm else 0, heads]
    z, b, a = x[:, -sum(sizes) :].float().split(sizes, dim=1)
    steps = functional.softplus(a + recurrence.step_bias).clamp(*recurrence.step_limits)
    decays, strengths = torch.exp(-recurrence.rate * steps), b.sigmoid() if norm else steps
    if norm:
        q, k = (t * (t.square().sum(dim=2, keepdim=True) + LENGTH_EPS).rsqrt() for t in (q, k))
        q = q / math.sqrt(key_dim)

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state * decays[row, :, None, None]
        news = v[row, :, None] - k[row, :, None] @ state if norm else v[row, :, None]
        state = state + k[row, :, :, None] * (strengths[row, :, None, None] * news)
        return state, (q[row, :, None] @ state)[:, 0]

    y = _run(plan, recurrence.offset, (heads, key_dim, value_dim), step)
    if norm:
        y = functional.rms_norm(y, [value_dim], norm.weight, norm.eps)
    if skip is not None:
        y = y + skip[:, None] * v
    return (y.flatten(1) * functional.silu(z)).to(x.dtype)


def _run(plan: StatePlan, offset: int, shape: tuple[int, ...], step: _Step) -> Tensor:
    """Take each sequence's state through its rows, and stack the rows' outputs."""
    memory, outputs = plan.memory, []
    block_bytes, end = memory.shape[1], offset + 4 * math.prod(shape)

    def find_parts(blocks: Iterable[int]) -> list[Tensor]:
        return [
            memory[block, max(0, offset - i * block_bytes) : end - i * block_bytes]
            for i, block in enumerate(blocks)
            if offset // block_bytes <= i <= (end - 1) // block_bytes
        ]

    targets = defaultdict(list)
    for row, blocks in zip(plan.state_rows.tolist(), plan.state_targets.tolist(), strict=True):
        targets[row].append(find_parts(blocks))
    for i, (first, last) in enumerate(pairwise(plan.row_starts.tolist())):
        state = torch.zeros(shape, device=memory.device)
        if plan.lengths[i] > last - first:
            saved = find_parts(plan.state_sources[i].tolist())
            state = torch.cat(saved).view(torch.float32).view(shape)
        for row in range(first, last):
            state, output = step(state, row)
            outputs.append(output)
            for parts in targets[row]:
                data = state.flatten().contiguous().view(torch.uint8)
                for part, own in zip(parts, data.split([len(p) for p in parts]), strict=True):
                    part.copy_(own)
    return torch.stack(outputs)
