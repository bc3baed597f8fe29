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

_PAIRS_PER_PROGRAM = 1024
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding this rounds a float32 to a whole number.


def rotate_and_write(
    qkv: Tensor,
    heads: Heads,
    rotation: Tensor | None,
    plan: CudaPlan,
    layer: int,
    device_info: DeviceInfo,
) -> None:
    q_norm, k_norm = heads.q_norm, heads.k_norm
    keys, values, key_scales, value_scales = plan.planes(layer)
    num_all_heads, tile_half = qkv.shape[1] // heads.head_dim, padded(heads.head_dim // 2)
    tile_heads = max(1, min(16, _PAIRS_PER_PROGRAM // tile_half))
    _rotate_and_write[(len(qkv), ceil_div(num_all_heads, tile_heads))](
        qkv,
        keys,
        values,
        key_scales,
        value_scales,
        rotation,
        plan.positions,
        plan.table_starts,
        plan.tables,
        q_gain=q_norm.weight if q_norm else None,
        k_gain=k_norm.weight if k_norm else None,
        q_eps=q_norm.eps if q_norm else None,
        k_eps=k_norm.eps if k_norm else None,
        num_heads=heads.num_heads,
        num_kv_heads=heads.num_kv_heads,
        half=heads.head_dim // 2,
        block_size=keys.shape[1],
        block_stride=keys.stride(0),
        table_stride=plan.tables.stride(0),
        writes=heads.writes,
        num_pairs=0 if rotation is None else rotation.shape[1] // 2,
        tile_heads=tile_heads,
        tile_half=tile_half,
        overlap=device_info.overlaps_launches,
        launch_pdl=device_info.overlaps_launches,
    )


@triton.jit(do_not_specialize_on_alignment=["tables"])
def _rotate_and_write(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor | None,
    key_scales: tl.tensor | None,
    value_scales: tl.tensor | None,
    rotation: tl.tensor | None,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    q_gain: tl.tensor | None,
    k_gain: tl.tensor | None,
    q_eps: tl.constexpr,
    k_eps: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    half: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    table_stride: tl.constexpr,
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
    table_start, position = tl.load(table_starts + row) - 1, tl.load(positions + row)
    if table_start < 0:  # The row only pads a CUDA graph's bucket.
        return
    head = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    i = tl.arange(0, tile_half)[None, :]
    first_value: tl.constexpr = num_heads + num_kv_heads
    num_all_heads: tl.constexpr = first_value + (0 if values is None else num_kv_heads)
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
    if q_gain is not None:
        a, b = _normalize_heads(a, b, is_query, q_gain, q_eps, at_a, at_b, i < half, half)
    if k_gain is not None:
        a, b = _normalize_heads(a, b, is_key, k_gain, k_eps, at_a, at_b, i < half, half)
    turned_a, turned_b = a, b
    if rotation is not None:
        cos = tl.load(rotation + 2 * row * num_pairs + i, turns, 1.0)
        sin = tl.load(rotation + (2 * row + 1) * num_pairs + i, turns, 0.0)
        turned_a, turned_b = a * cos - b * sin, b * cos + a * sin

    tl.store(source + at_a, turned_a, inside & is_query)
    tl.store(source + at_b, turned_b, inside & is_query)
    if writes:
        block = tl.load(tables + (table_start + position // block_size) * table_stride).to(tl.int64)
        slot, at = position % block_size * num_kv_heads + head, (at_a, at_b, i < half)
        place = (block, slot - num_heads, is_key)
        _write(keys, key_scales, place, at, turned_a, turned_b, 2 * half, block_stride)
        if values is not None:
            place = (block, slot - first_value, is_value & (head < num_all_heads))
            _write(values, value_scales, place, at, a, b, 2 * half, block_stride)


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
def _write(
    plane: tl.tensor,
    scales: tl.tensor | None,
    place: tl.tuple,
    at: tl.tuple,
    a: tl.tensor,
    b: tl.tensor,
    head_dim: tl.constexpr,
    block_stride: tl.constexpr,
) -> None:
    """Write the chosen heads to the cache. In int8, each head is scaled so that its peak is 127."""
    block, slot, chosen = place
    at_a, at_b, exists = at
    if scales is not None:
        peak = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), axis=1, keep_dims=True)
        tl.store(scales + block * (block_stride // 4) + slot, peak / 127, chosen)
        factor = 127 / tl.maximum(peak, 1e-30)
        a, b = (a * factor + _ROUNDER) - _ROUNDER, (b * factor + _ROUNDER) - _ROUNDER
    target = plane + block * block_stride + slot * head_dim
    tl.store(target + at_a, a, chosen & exists)
    tl.store(target + at_b, b, chosen & exists)
