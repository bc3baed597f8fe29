"""Sampling on the device: one program for each row, which scans the logits and never sorts them.

It uses the Gumbel-max trick, as `Kernels.sample` defines it. A token's *depth* is how far its logit
lies below the row's largest, divided by the temperature. Top-k and top-p each come down to a limit
on the depth, and a token is "above" a limit if its depth is smaller.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cuda.language import padded
from baton.kernels.interface import SamplingParams

_MAX_TILE = 8192
_NUM_FIELDS = tl.constexpr(5)
_INFINITY = tl.constexpr(float("inf"))
_INFINITY_BITS = tl.constexpr(0x7F800000)


def pack_params(params: SamplingParams) -> NDArray[np.int32]:
    """The bits of each row's temperature, top_k, top_p and two key words."""
    fields = [params.temperature, params.top_k, params.top_p, params.keys]
    return np.column_stack([field.view(np.int32) for field in fields])


def sample(logits: Tensor, packed: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    tile = min(_MAX_TILE, padded(vocab_size))
    _sample[(num_rows,)](logits, packed, tokens, vocab_size, tile, num_warps=max(1, tile // 512))
    return tokens


@triton.jit
def _sample(
    logits: tl.tensor,
    packed: tl.tensor,  # Triton's launcher reserves the name `params`.
    tokens: tl.tensor,
    vocab_size: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    logits += index * vocab_size
    own = packed + index * _NUM_FIELDS
    temperature = tl.load(own).to(tl.float32, bitcast=True)
    top_k, top_p = tl.load(own + 1), tl.load(own + 2).to(tl.float32, bitcast=True)
    key = (tl.load(own + 3).to(tl.uint32), tl.load(own + 4).to(tl.uint32))

    peak, token = _find_peak(logits, vocab_size, tile)
    if tl.abs(peak) == _INFINITY:
        token = -1
    elif temperature > 0:
        row = (logits, peak, 1 / temperature)
        limit = tl.full([], _INFINITY, tl.float32)
        if top_k < vocab_size:
            limit = _top_k_limit(row, top_k, vocab_size, tile)
        token = _gumbel_max(row, key, limit, vocab_size, tile)
        if top_p < 1:
            # This is rejection sampling. If top_p excludes the sampled token, it also excludes all
            # deeper ones, so the next try leaves them out. On average each try halves the
            # probability that is left, so few tries are needed.
            allowed = top_p * _mass_above(row, limit, vocab_size, tile)
            limit = _depths(row, token, vocab_size)
            while _mass_above(row, limit, vocab_size, tile) >= allowed:
                token = _gumbel_max(row, key, limit, vocab_size, tile)
                limit = _depths(row, token, vocab_size)
    tl.store(tokens + index, token)


@triton.jit
def _find_peak(
    logits: tl.tensor, vocab_size: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit and its first token. NaN counts as infinity."""
    best, best_ids = tl.full([tile], -_INFINITY, tl.float32), tl.zeros([tile], tl.int32)
    for first in range(0, vocab_size, tile):
        ids = first + tl.arange(0, tile)
        logit = tl.load(logits + ids, ids < vocab_size, -_INFINITY)
        logit = tl.where(logit == logit, logit, _INFINITY)
        best, best_ids = tl.maximum(best, logit), tl.where(logit > best, ids, best_ids)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_ids, vocab_size))


@triton.jit
def _depths(row: tl.tuple, ids: tl.tensor, vocab_size: tl.constexpr) -> tl.tensor:
    logits, peak, inverse_temperature = row
    return (peak - tl.load(logits + ids, ids < vocab_size, -_INFINITY)) * inverse_temperature


@triton.jit
def _top_k_limit(
    row: tl.tuple, top_k: tl.tensor, vocab_size: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """A depth above which lie exactly the tokens that top_k keeps.

    Floats that are not negative are ordered like their bits, so bisecting those takes at most 31
    scans. Without a tie at the cut it ends sooner.
    """
    low, high = tl.full([], 0, tl.int32), tl.full([], _INFINITY_BITS, tl.int32)
    while high - low > 1:
        middle = low + (high - low) // 2
        counts = tl.zeros([tile], tl.int32)
        for first in range(0, vocab_size, tile):
            depth = _depths(row, first + tl.arange(0, tile), vocab_size)
            counts += (depth < middle.to(tl.float32, bitcast=True)).to(tl.int32)
        count = tl.sum(counts)
        low = tl.where(count <= top_k, middle, low)
        high = tl.where(count >= top_k, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _mass_above(
    row: tl.tuple, limit: tl.tensor, vocab_size: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """The probability of the tokens above `limit`, as a multiple of the peak's."""
    mass = tl.zeros([tile], tl.float32)
    for first in range(0, vocab_size, tile):
        depth = _depths(row, first + tl.arange(0, tile), vocab_size)
        mass += tl.where(depth < limit, tl.exp(-depth), 0.0)
    return tl.sum(mass)


@triton.jit
def _gumbel_max(
    row: tl.tuple,
    key: tl.tuple,
    limit: tl.tensor,
    vocab_size: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """Of the tokens above `limit`, the first for which noise minus depth is largest."""
    best, best_ids = tl.full([tile], -_INFINITY, tl.float32), tl.zeros([tile], tl.int32)
    for first in range(0, vocab_size, tile):
        ids = first + tl.arange(0, tile)
        depth = _depths(row, ids, vocab_size)
        score = tl.where(depth < limit, _gumbel_noise(key, ids) - depth, -_INFINITY)
        best, best_ids = tl.maximum(best, score), tl.where(score > best, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, vocab_size))


@triton.jit
def _gumbel_noise(key: tl.tuple, ids: tl.tensor) -> tl.tensor:
    """The same noise as `reference.gumbel_noise`."""
    bits = _mix(_mix(ids.to(tl.uint32) ^ key[0]) + key[1])
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Triton has no log1p. This quotient cancels the error of rounding 1 - uniform.
    rest = tl.minimum(1 - uniform, 1 - 2.0**-24)
    return -tl.log(tl.log(rest) * (uniform / (rest - 1)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
