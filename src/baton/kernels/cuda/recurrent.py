"""Layers with recurrent state, which read and write that state where it lies in the pool's blocks.

The scan takes up to 16 tokens in a turn, as a few small matrix products. A turn ends early at a row
after which the state is to be saved, so snapshots cost no further launch. fla-core's kernels do not
fit here: they keep each state in one piece, give it in float32 only at the end of a sequence, and
tune themselves in the middle of a step.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, padded, softplus, span
from baton.kernels.interface import Convolution, Recurrence
from baton.kernels.recurrent import LENGTH_EPS
from baton.kernels.steps import StatePlan

_ROWS = tl.constexpr(16)
_CHANNELS = tl.constexpr(128)
_LENGTH_EPS = tl.constexpr(LENGTH_EPS)


def convolve(
    x: Tensor, convolution: Convolution, plan: StatePlan, device_info: DeviceInfo
) -> Tensor:
    num_taps, num_channels = convolution.weight.shape
    out, overlap = x.new_empty((len(x), num_channels)), device_info.overlaps_launches
    _convolve[(len(plan.lengths), ceil_div(num_channels, _CHANNELS.value))](
        x,
        convolution.weight,
        convolution.bias,
        out,
        *_describe(plan, convolution.offset),
        row_stride=x.stride(0),
        num_channels=num_channels,
        num_earlier=num_taps - 1,
        tile_earlier=triton.next_power_of_2(num_taps - 1),
        has_silu=convolution.has_silu,
        overlap=overlap,
        launch_pdl=overlap,
    )
    return out


def scan(
    qkv: Tensor, x: Tensor, recurrence: Recurrence, plan: StatePlan, device_info: DeviceInfo
) -> Tensor:
    num_heads, norm, overlap = recurrence.num_heads, recurrence.norm, device_info.overlaps_launches
    out = x.new_empty((len(x), num_heads * recurrence.value_dim))
    tile_keys, tile_values = padded(recurrence.key_dim), padded(recurrence.value_dim)
    _scan[(len(plan.lengths), num_heads)](
        qkv,
        x,
        recurrence.rate,
        recurrence.step_bias,
        recurrence.skip,
        norm.weight if norm else None,
        out,
        *_describe(plan, recurrence.offset),
        row_stride=x.stride(0),
        num_heads=num_heads,
        num_key_heads=recurrence.num_key_heads,
        key_dim=recurrence.key_dim,
        value_dim=recurrence.value_dim,
        least_step=recurrence.step_limits[0],
        largest_step=recurrence.step_limits[1],
        eps=norm.eps if norm else None,
        # The tensor cores' 19-bit floats are finer than 16-bit activations.
        precision="ieee" if x.dtype == torch.float32 else "tf32",
        tile_keys=tile_keys,
        tile_values=tile_values,
        overlap=overlap,
        num_warps=8 if tile_keys * tile_values > 4096 else 4,
        num_stages=1,
        launch_pdl=overlap,
    )
    return out


def _describe(plan: StatePlan, offset: int) -> tuple[object, ...]:
    """The arguments that both kernels have. Sizes and offsets count floats."""
    sequences = plan.row_starts, plan.lengths, plan.save_starts
    moves = plan.state_sources, plan.state_rows, plan.state_targets
    memory = plan.memory.view(torch.float32)
    return memory, sequences, *moves, offset // 4, memory.shape[1], plan.state_sources.shape[1]


@triton.jit(do_not_specialize=["offset"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    sequences: tl.tuple,
    sources: tl.tensor,
    save_rows: tl.tensor,
    targets: tl.tensor,
    offset: int,
    block_floats: tl.constexpr,
    state_blocks: tl.constexpr,
    row_stride: tl.constexpr,
    num_channels: tl.constexpr,
    num_earlier: tl.constexpr,
    tile_earlier: tl.constexpr,
    has_silu: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program takes some channels of one sequence."""
    await_inputs(overlap)
    first_row, end_row, has_past, first_save, end_save = _find_sequence(sequences)
    if first_row >= end_row:
        return
    channel = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    tap, exists = tl.arange(0, tile_earlier)[:, None], channel < num_channels
    element, kept = offset + channel * num_earlier + tap, exists & (tap < num_earlier)
    source = _locate(memory, sources + tl.program_id(0) * state_blocks, element, kept, block_floats)
    earlier = tl.load(source, kept & has_past, 0.0)
    tl.debug_barrier()  # A save may overwrite what another thread has yet to load.
    inputs = (x + channel, exists, earlier, first_row, end_row)

    for first in span(first_row, end_row, _ROWS):
        row = first + tl.arange(0, _ROWS)[:, None]
        y = tl.zeros([_ROWS, _CHANNELS], tl.float32) + tl.load(bias + channel, exists, 0.0)
        for i in tl.static_range(num_earlier + 1):
            factor = tl.load(weight + i * num_channels + channel, exists, 0.0)
            y += factor * _read_inputs(inputs, row + (i - num_earlier), row_stride, num_earlier)
        if has_silu:
            y *= tl.sigmoid(y)
        tl.store(out + row.to(tl.int64) * num_channels + channel, y, exists & (row < end_row))
    for save in span(first_save, end_save, 1):
        newest = tl.load(save_rows + save) + 1 - num_earlier + tap
        target = _locate(memory, targets + save * state_blocks, element, kept, block_floats)
        tl.store(target, _read_inputs(inputs, newest, row_stride, num_earlier), kept)


@triton.jit
def _read_inputs(
    inputs: tl.tuple, row: tl.tensor, row_stride: tl.constexpr, num_earlier: tl.constexpr
) -> tl.tensor:
    """The inputs of these rows. Those before the sequence's first row come from its state."""
    x, exists, earlier, first_row, end_row = inputs
    inside = exists & (row >= first_row) & (row < end_row)
    values = tl.load(x + row.to(tl.int64) * row_stride, inside, 0.0).to(tl.float32)
    tap = tl.arange(0, earlier.shape[0])[:, None]
    for i in tl.static_range(num_earlier):
        saved = tl.sum(tl.where(tap == i, earlier, 0.0), axis=0, keep_dims=True)
        values = tl.where(row == first_row + (i - num_earlier), saved, values)
    return values


@triton.jit(do_not_specialize=["offset"])
def _scan(
    qkv: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor | None,  # Mamba 2 has these,
    gains: tl.tensor | None,  # and the delta rule has these.
    out: tl.tensor,
    memory: tl.tensor,
    sequences: tl.tuple,
    sources: tl.tensor,
    save_rows: tl.tensor,
    targets: tl.tensor,
    offset: int,
    block_floats: tl.constexpr,
    state_blocks: tl.constexpr,
    row_stride: tl.constexpr,
    num_heads: tl.constexpr,
    num_key_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    least_step: tl.constexpr,
    largest_step: tl.constexpr,
    eps: tl.constexpr,
    precision: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_values: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program takes one head of one sequence. `Recurrence` has the formulas for one token.

    Row i adds outer(k[i], news[i]) to the state. So its output is q[i] times the state from before
    the turn, plus (q[i] @ k[j]) * news[j] for each row j up to i, with each term decayed since.
    """
    await_inputs(overlap)
    row_at, end_row, has_past, save, end_save = _find_sequence(sequences)
    if row_at >= end_row:
        return
    head, key_width = tl.program_id(1), num_key_heads * key_dim
    key, value = tl.arange(0, tile_keys), tl.arange(0, tile_values)[None, :]
    element = offset + (head * key_dim + key[:, None]) * value_dim + value
    kept = (key[:, None] < key_dim) & (value < value_dim)
    source = _locate(memory, sources + tl.program_id(0) * state_blocks, element, kept, block_floats)
    state = tl.load(source, kept & has_past, 0.0)
    tl.debug_barrier()  # A save may overwrite what another thread has yet to load.
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    i, j = tl.arange(0, _ROWS)[:, None], tl.arange(0, _ROWS)[None, :]

    while row_at < end_row:
        stop = tl.minimum(row_at + _ROWS, end_row)
        stop = tl.minimum(stop, tl.load(save_rows + save, save < end_save, end_row) + 1)
        row, is_real = (row_at + i).to(tl.int64), row_at + i < stop
        own = qkv + row * (2 * key_width + num_heads * value_dim)
        keys = own + head // (num_heads // num_key_heads) * key_dim + key[None, :]
        in_key, in_value = is_real & (key[None, :] < key_dim), is_real & (value < value_dim)
        q = tl.load(keys, in_key, 0.0).to(tl.float32)
        k = tl.load(keys + key_width, in_key, 0.0).to(tl.float32)
        v = tl.load(own + 2 * key_width + head * value_dim + value, in_value, 0.0).to(tl.float32)
        at_a = x + (row + 1) * row_stride - num_heads
        a = tl.load(at_a + head, is_real, 0.0).to(tl.float32)
        step = tl.minimum(tl.maximum(softplus(a + step_bias), least_step), largest_step)
        log_decay = tl.where(is_real, -rate * step, 0.0)
        # Summing each stretch by itself loses no small decay beside a large one.
        between = tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, log_decay, 0.0), 0)), 0.0)
        since_start = tl.exp(tl.sum(tl.where(i >= j, tl.trans(log_decay), 0.0), 1, keep_dims=True))
        until_end = tl.exp(tl.sum(tl.where(i < j, tl.trans(log_decay), 0.0), 1, keep_dims=True))

        if gains is None:
            news, at_z = step * v, at_a - num_heads * value_dim
        else:
            q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + _LENGTH_EPS) * key_dim)
            k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + _LENGTH_EPS)
            strength = tl.sigmoid(tl.load(at_a - num_heads + head, is_real, 0.0).to(tl.float32))
            news = strength * (v - since_start * tl.dot(k, state, input_precision=precision))
            if stop > row_at + 1:  # Each row also corrects what the rows before it have added.
                overlaps = tl.dot(k, tl.trans(k), input_precision=precision) * between
                inverse = _invert(tl.where(i > j, strength * overlaps, 0.0))
                news = tl.dot(inverse, news, input_precision=precision)
            at_z = at_a - num_heads * (value_dim + 1)
        y = since_start * tl.dot(q, state, input_precision=precision)
        seen = tl.dot(q, tl.trans(k), input_precision=precision) * between
        y = tl.dot(seen, news, y, input_precision=precision)
        state *= tl.exp(tl.sum(log_decay))
        state += tl.dot(tl.trans(k * until_end), news, input_precision=precision)

        if gains is None:
            y += tl.load(skips + head) * v
        else:
            y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / value_dim + eps)
            y *= tl.load(gains + value, value < value_dim, 0.0)
        z = tl.load(at_z + head * value_dim + value, in_value, 0.0).to(tl.float32)
        y *= z * tl.sigmoid(z)
        tl.store(out + (row * num_heads + head) * value_dim + value, y, in_value)
        while tl.load(save_rows + save, save < end_save, end_row) < stop:
            target = _locate(memory, targets + save * state_blocks, element, kept, block_floats)
            tl.store(target, state, kept)
            save += 1
        row_at = stop


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of 1 + `lower`, which is zero on and above its diagonal.

    It inverts blocks of 2 on the diagonal, then of 4, 8 and 16, each from its two halves.
    """
    i, j = tl.arange(0, _ROWS)[:, None], tl.arange(0, _ROWS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        right = tl.dot(corners, inverse, input_precision="ieee")
        inverse -= tl.dot(inverse, right, input_precision="ieee")
    return inverse


@triton.jit
def _find_sequence(sequences: tl.tuple) -> tuple[tl.tensor, ...]:
    """This program's first row and end row, whether it has a state, and its first and end save."""
    row_starts, lengths, save_starts = sequences
    index = tl.program_id(0)
    first_row, end_row = tl.load(row_starts + index), tl.load(row_starts + index + 1)
    has_past = tl.load(lengths + index) > end_row - first_row
    saves = tl.load(save_starts + index), tl.load(save_starts + index + 1)
    return first_row, end_row, has_past, saves[0], saves[1]


@triton.jit
def _locate(
    memory: tl.tensor,
    blocks: tl.tensor,
    element: tl.tensor,
    mask: tl.tensor,
    block_floats: tl.constexpr,
) -> tl.tensor:
    """The addresses of these elements of the state that fills `blocks`."""
    block = tl.load(blocks + element // block_floats, mask, 0).to(tl.int64)
    return memory + block * block_floats + element % block_floats
