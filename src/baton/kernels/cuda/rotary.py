"""The kernel before attention: it rotates queries in place, and writes K and V to the cache."""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, padded
from baton.kernels.cuda.plan import CudaPlan
from baton.kernels.interface import Heads

_HEADS_PER_PROGRAM = 16


def rotate_and_write(
    qkv: Tensor,
    heads: Heads,
    rotation: Tensor | None,
    plan: CudaPlan,
    layer: int,
    device_info: DeviceInfo,
) -> None:
    q_norm, k_norm = heads.q_norm, heads.k_norm
    num_all_heads = heads.num_heads + 2 * heads.num_kv_heads
    _rotate_and_write[(len(qkv), ceil_div(num_all_heads, _HEADS_PER_PROGRAM))](
        qkv,
        plan.cache.keys[layer],
        plan.cache.values[layer],
        rotation,
        plan.slot_mapping,
        q_gain=q_norm.weight if q_norm else None,
        k_gain=k_norm.weight if k_norm else None,
        q_eps=q_norm.eps if q_norm else None,
        k_eps=k_norm.eps if k_norm else None,
        num_heads=heads.num_heads,
        num_kv_heads=heads.num_kv_heads,
        half=heads.head_dim // 2,
        block_size=plan.cache.keys.shape[2],
        block_stride=plan.cache.keys.stride(1),
        writes=heads.writes,
        num_pairs=0 if rotation is None else rotation.shape[1] // 2,
        tile_heads=_HEADS_PER_PROGRAM,
        tile_half=padded(heads.head_dim // 2),
        overlap=device_info.overlaps_launches,
        launch_pdl=device_info.overlaps_launches,
    )


@triton.jit
def _rotate_and_write(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotation: tl.tensor | None,
    slot_mapping: tl.tensor,
    q_gain: tl.tensor | None,
    k_gain: tl.tensor | None,
    q_eps: tl.constexpr,
    k_eps: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    half: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    writes: tl.constexpr,
    num_pairs: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_half: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program takes some heads of one row, with each head as pairs of elements a and b.

    The elements that do not turn form pairs too, with a cosine of one and a sine of zero.
    """
    await_inputs(overlap)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    i = tl.arange(0, tile_half)[None, :]
    first_value: tl.constexpr = num_heads + num_kv_heads
    num_all_heads: tl.constexpr = first_value + num_kv_heads
    is_query, is_value = head < num_heads, head >= first_value
    is_key = (head >= num_heads) & (head < first_value)
    inside = (head < num_all_heads) & (i < half)

    turns = i < num_pairs
    at_a, at_b = i, half + i
    if num_pairs < half:
        at_a, at_b = tl.where(turns, i, num_pairs + i), tl.where(turns, num_pairs + i, half + i)
    source = qkv + (row * num_all_heads + head) * (2 * half)
    a = tl.load(source + at_a, inside, 0.0).to(tl.float32)
    b = tl.load(source + at_b, inside, 0.0).to(tl.float32)
    slot = tl.load(slot_mapping + row).to(tl.int64) - 1
    if q_gain is not None:
        a, b = _normalize_heads(a, b, is_query, q_gain, q_eps, at_a, at_b, i < half, half)
    if k_gain is not None:
        a, b = _normalize_heads(a, b, is_key, k_gain, k_eps, at_a, at_b, i < half, half)
    turned_a, turned_b = a, b
    if rotation is not None:
        cos = tl.load(rotation + 2 * row * num_pairs + i, turns, 1.0)
        sin = tl.load(rotation + (2 * row + 1) * num_pairs + i, turns, 0.0)
        turned_a, turned_b = a * cos - b * sin, b * cos + a * sin

    inside &= slot >= 0  # A row that only pads a CUDA graph's bucket has no slot.
    _store_heads(source, at_a, at_b, turned_a, turned_b, inside & is_query)
    if writes:
        place = slot // block_size * block_stride + slot % block_size * num_kv_heads * (2 * half)
        key = keys + place + (head - num_heads) * (2 * half)
        value = values + place + (head - first_value) * (2 * half)
        _store_heads(key, at_a, at_b, turned_a, turned_b, inside & is_key)
        _store_heads(value, at_a, at_b, a, b, inside & is_value)


@triton.jit
def _normalize_heads(
    a: tl.tensor,
    b: tl.tensor,
    chosen: tl.tensor,
    gain: tl.tensor,
    eps: tl.constexpr,
    at_a: tl.tensor,
    at_b: tl.tensor,
    exists: tl.tensor,
    half: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1, keep_dims=True) / (2 * half) + eps)
    gain_a, gain_b = tl.load(gain + at_a, exists, 0.0), tl.load(gain + at_b, exists, 0.0)
    return tl.where(chosen, a * scale * gain_a, a), tl.where(chosen, b * scale * gain_b, b)


@triton.jit
def _store_heads(
    target: tl.tensor, at_a: tl.tensor, at_b: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(target + at_a, a, mask)
    tl.store(target + at_b, b, mask)
