"""The kernels in plain torch, on any device. The other back ends are tested against these."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Attention, Batch, Cache, Draws, Kernels, Norm

_WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def copy_of(
        cls, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> "Linear":
        if bias is not None:
            bias = bias.to(device, dtype, copy=True)
        return cls(weight.to(device, dtype, copy=True), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Sequence:
    rows: slice
    blocks: Tensor  # the block of each position so far
    offsets: Tensor  # and its place in that block


@dataclass(frozen=True)
class ReferencePlan:
    cache: Cache
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor
    cos: Tensor
    sin: Tensor
    sequences: list[Sequence]


class ReferenceKernels(Kernels[Linear, ReferencePlan]):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return Linear.copy_of(weight, bias, self.device, self.dtype)

    def plan(self, batch: Batch, cache: Cache, frequencies: Tensor) -> ReferencePlan:
        block_size = cache.keys.shape[2]
        tables = self._indices(batch.block_tables)
        sequences = []
        for i, length in enumerate(batch.lengths.tolist()):
            seen = torch.arange(length, device=self.device)
            rows = slice(int(batch.row_starts[i]), int(batch.row_starts[i + 1]))
            sequences.append(Sequence(rows, tables[i, seen // block_size], seen % block_size))
        positions = self._indices(batch.positions())
        angles = positions.float()[:, None, None] * frequencies
        return ReferencePlan(
            cache=cache,
            tokens=self._indices(batch.tokens),
            positions=positions,
            logit_rows=self._indices(batch.logit_rows),
            cos=angles.cos(),
            sin=angles.sin(),
            sequences=sequences,
        )

    def embed(self, table: Linear, plan: ReferencePlan) -> Tensor:
        return table.weight[plan.tokens]

    def norm_linear(self, x: Tensor, norm: Norm, matrix: Linear) -> Tensor:
        return matrix(_normalize(x, norm))

    def norm_gated(
        self, x: Tensor, norm: Norm, matrix: Linear, extra: Tensor | None = None
    ) -> Tensor:
        both = matrix(_normalize(x, norm))
        gate, up = (both if extra is None else both + extra).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Linear) -> None:
        residual += matrix(x)

    def attend(self, qkv: Tensor, attention: Attention, layer: int, plan: ReferencePlan) -> Tensor:
        heads = [attention.num_heads, attention.num_kv_heads, attention.num_kv_heads]
        q, k, v = qkv.unflatten(1, (-1, attention.head_dim)).split(heads, dim=1)
        q = _rotate(_normalize(q, attention.q_norm), plan)
        k = _rotate(_normalize(k, attention.k_norm), plan)
        keys, values = plan.cache.keys[layer], plan.cache.values[layer]
        mixed = torch.empty_like(q)
        for sequence in plan.sequences:
            rows, seen = sequence.rows, (sequence.blocks, sequence.offsets)
            positions = plan.positions[rows]
            new = (sequence.blocks[positions], sequence.offsets[positions])
            keys[new], values[new] = k[rows].to(keys.dtype), v[rows].to(values.dtype)
            distance = positions[:, None] - torch.arange(len(sequence.blocks), device=self.device)
            visible = distance >= 0
            if attention.window is not None:
                visible &= distance < attention.window
            mixed[rows] = functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1)[None],
                keys[seen].to(self.dtype).transpose(0, 1)[None],
                values[seen].to(self.dtype).transpose(0, 1)[None],
                attn_mask=visible,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return mixed.flatten(1)

    def logits(self, x: Tensor, norm: Norm, head: Linear, plan: ReferencePlan) -> Tensor:
        return head(_normalize(x[plan.logit_rows], norm)).float()

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        peaks = logits.amax(dim=-1)
        tokens = logits.argmax(dim=-1)
        for row in draws.temperature.nonzero()[0]:
            z = (logits[row] - peaks[row]) / float(draws.temperature[row])
            floor = _lowest_staying(z, int(draws.top_k[row]), float(draws.top_p[row]))
            noise = gumbel_noise(draws.keys[row].tolist(), len(z), self.device)
            tokens[row] = torch.where(z >= floor, z + noise, -torch.inf).argmax()
        return torch.where(peaks.isfinite(), tokens, -1)

    def _indices(self, array: object) -> Tensor:
        return torch.tensor(array, dtype=torch.int64, device=self.device)


def gumbel_noise(key: list[int], vocab_size: int, device: torch.device) -> Tensor:
    """Standard Gumbel noise for each token id, as a function of the key's two 32-bit words."""
    bits = _mix((_mix(torch.arange(vocab_size, device=device) ^ key[0]) + key[1]) & _WORD)
    # Winners come from uniform values near 0, where float32 is dense and log1p is exact.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)


def _lowest_staying(z: Tensor, top_k: int, top_p: float) -> Tensor:
    ranked = z.sort(descending=True).values
    if top_p >= 1:
        return ranked[top_k - 1]
    weights = ranked.double().exp() * (ranked >= ranked[top_k - 1])
    num_below_p = (weights.cumsum(0) < top_p * weights.sum()).sum()
    return ranked[num_below_p.clamp(max=top_k - 1)]


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + norm.eps)
    return (wide * scale).to(x.dtype) * norm.weight


def _rotate(x: Tensor, plan: ReferencePlan) -> Tensor:
    a, b = x.float().chunk(2, dim=-1)
    turned = [a * plan.cos - b * plan.sin, b * plan.cos + a * plan.sin]
    return torch.cat(turned, dim=-1).to(x.dtype)
