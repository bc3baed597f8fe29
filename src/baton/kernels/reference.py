"""The kernels in plain torch, on any device. The other back ends are tested against these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels import recurrent, sparse
from baton.kernels.interface import (
    Convolution,
    Heads,
    Kernels,
    Norm,
    Recurrence,
    SamplingParams,
)
from baton.kernels.options import Activation, Routing, Scoring
from baton.kernels.steps import Batch, Cache, Entries, Plan, StatePlan
from baton.kernels.weight import Weight

_WORD = 0xFFFFFFFF
_SCORINGS: dict[Scoring, Callable[[Tensor], Tensor]] = {
    Scoring.softmax: lambda logits: logits.softmax(dim=1),
    Scoring.sigmoid: torch.sigmoid,
    Scoring.sqrtsoftplus: lambda logits: functional.softplus(logits).sqrt(),
}

_Slots = tuple[Tensor, Tensor]  # blocks, and places in them


@dataclass(frozen=True)
class TorchMatrix:
    weight: Weight  # A quantized one is dequantized for each product.
    bias: Tensor | None


TorchExperts = Sequence[tuple[TorchMatrix, TorchMatrix]]


@dataclass(frozen=True)
class _Context:
    """Where one sequence's rows are in the step, and its positions in the cache."""

    rows: slice
    start: int  # the position of its first row
    blocks: Tensor  # the block of each position so far
    offsets: Tensor  # and its place in that block


@dataclass(frozen=True)
class ReferencePlan(Plan):
    contexts: list[_Context]


class ReferenceKernels(Kernels[TorchMatrix, TorchExperts, ReferencePlan]):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def pack(self, weight: Weight | Tensor, bias: Tensor | None = None) -> TorchMatrix:
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        if (weight := Weight.of(weight)).is_dense:
            weight = Weight.of(weight.codes.to(self.dtype).contiguous())
        return TorchMatrix(weight.to(self.device), bias)

    def pack_experts(self, experts: TorchExperts) -> TorchExperts:
        return experts

    def embed(self, table: TorchMatrix, tokens: Tensor) -> Tensor:
        return table.weight.select_outputs(tokens).dequantize(self.dtype)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return _normalize(x, norm)

    def add_normalize(self, x: Tensor, addend: Tensor, norm: Norm) -> Tensor:
        return self.normalize(x.add_(addend), norm)

    def linear(
        self, x: Tensor, matrix: TorchMatrix, activation: Activation | None = None
    ) -> Tensor:
        y = functional.linear(x, matrix.weight.dequantize(self.dtype), matrix.bias)
        return self.apply(y, activation)

    def linear_by_head(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        weights = matrix.weight.codes.unflatten(0, (x.shape[1], -1))
        return torch.bmm(x.transpose(0, 1), weights.mT).transpose(0, 1)

    def logits(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        return self.linear(x, matrix).float()

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        (gate, up), limit = gate_up.float().chunk(2, dim=-1), activation.limit
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        opening = torch.sigmoid(gate * (activation.alpha + activation.beta * gate * gate))
        return (gate * opening * (up + activation.offset)).to(gate_up.dtype)

    def convolve(self, x: Tensor, convolution: Convolution, plan: StatePlan) -> Tensor:
        return recurrent.convolve(x, convolution, plan)

    def scan(self, qkv: Tensor, x: Tensor, recurrence: Recurrence, plan: StatePlan) -> Tensor:
        return recurrent.scan(qkv, x, recurrence, plan)

    def choose_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, counts: Tensor, top_k: int
    ) -> Tensor:
        return sparse.choose_entries(queries, weights, keys, counts, top_k)

    def attend_chosen(
        self,
        queries: Tensor,
        sources: Sequence[tuple[Entries, Tensor]],
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        return sparse.attend_chosen(queries, sources, scale, sinks)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = _SCORINGS[routing.scoring](logits)
        merits = scores if bias is None else scores + bias
        if routing.top_groups < routing.num_groups:
            grouped = merits.unflatten(1, (routing.num_groups, -1))
            losers = _best_first(grouped.topk(2).values.sum(dim=2))[:, routing.top_groups :, None]
            merits = grouped.scatter(
                1, losers.expand(-1, -1, grouped.shape[2]), -torch.inf
            ).flatten(1)
        ids = _best_first(merits)[:, : routing.top_k]
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights /= weights.sum(dim=1, keepdim=True).clamp(min=1e-20)
        return ids, weights * routing.scale

    def mix_experts(
        self, x: Tensor, experts: TorchExperts, activation: Activation, ids: Tensor, weights: Tensor
    ) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for id in ids.unique().tolist():
            (rows, ranks), (gate_up, down) = (ids == id).nonzero(as_tuple=True), experts[id]
            y = self.linear(self.linear(x[rows], gate_up, activation), down)
            total.index_add_(0, rows, weights[rows, ranks, None] * y)
        return total.to(x.dtype)

    def plan(self, batch: Batch, cache: Cache) -> ReferencePlan:
        block_size = cache.keys.shape[2]
        tables = self._indices(batch.block_tables[cache.table])
        contexts = []
        for i, length in enumerate(batch.lengths.tolist()):
            seen = torch.arange(length, device=self.device)
            rows = slice(int(batch.row_starts[i]), int(batch.row_starts[i + 1]))
            start, blocks = length - (rows.stop - rows.start), tables[i, seen // block_size]
            contexts.append(_Context(rows, start, blocks, seen % block_size))
        tokens, positions = self._indices(batch.tokens), self._indices(batch.positions())
        return ReferencePlan(tokens, positions, self._indices(batch.logit_rows), cache, contexts)

    def attend(
        self, qkv: Tensor, heads: Heads, rotation: Tensor | None, plan: ReferencePlan, layer: int
    ) -> Tensor:
        cache = plan.cache
        counts = [heads.num_heads, heads.num_kv_heads, 0 if cache.is_latent else heads.num_kv_heads]
        q, k, v = qkv.unflatten(1, (-1, heads.head_dim)).split(counts, dim=1)
        q = _rotate(_normalize(q, heads.q_norm), rotation)
        k = _rotate(_normalize(k, heads.k_norm), rotation)
        keys = _Plane(cache.keys, cache.planes.get("key scales"), layer)
        values = _Plane(cache.values, cache.planes.get("value scales"), layer)
        mixed = torch.empty_like(q)
        for context in plan.contexts:
            rows, start = context.rows, context.start
            if heads.writes:
                new = (context.blocks[start:], context.offsets[start:])
                keys.write(new, k[rows])
                values.write(new, k[rows] if cache.is_latent else v[rows])
            first = max(0, start + 1 - heads.window) if heads.window else 0
            seen = (context.blocks[first:], context.offsets[first:])
            positions = torch.arange(first, len(context.blocks), device=self.device)
            distance = plan.positions[rows, None] - positions
            visible = distance >= 0
            if heads.window is not None:
                visible &= distance < heads.window
            mixed[rows] = _attend(q[rows], keys.read(seen), values.read(seen), visible, heads)
        return mixed.flatten(1)

    def sample(self, logits: Tensor, params: SamplingParams) -> Tensor:
        peaks = logits.amax(dim=-1)
        tokens = logits.argmax(dim=-1)
        for row in params.temperature.nonzero()[0]:
            z = (logits[row] - peaks[row]) / float(params.temperature[row])
            floor = _lowest_staying(z, int(params.top_k[row]), float(params.top_p[row]))
            noise = gumbel_noise(params.keys[row].tolist(), len(z), self.device)
            tokens[row] = torch.where(z >= floor, z + noise, -torch.inf).argmax()
        return torch.where(peaks.isfinite(), tokens, -1)

    def _indices(self, array: object) -> Tensor:
        return torch.tensor(array, dtype=torch.int64, device=self.device)


def gumbel_noise(key: list[int], vocab_size: int, device: torch.device) -> Tensor:
    """Standard Gumbel noise for each token id, as a function of the key's two 32-bit words."""
    bits = _mix((_mix(torch.arange(vocab_size, device=device) ^ key[0]) + key[1]) & _WORD)
    # The largest noise comes from uniform values near 0, where float32 is dense and log1p is exact.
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
    return (wide * scale * norm.weight).to(x.dtype)


def _rotate(x: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return x
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    (a, b), rest = x[..., : rotation.shape[1]].chunk(2, dim=-1), x[..., rotation.shape[1] :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


class _Plane:
    """The keys or the values of one layer."""

    def __init__(self, codes: Tensor, scales: Tensor | None, layer: int) -> None:
        self._codes, self._scales = codes[layer], None if scales is None else scales[layer]

    def write(self, slots: _Slots, heads: Tensor) -> None:
        if self._scales is not None:
            peaks = heads.float().abs().amax(dim=-1, keepdim=True)
            heads = (heads * (127 / peaks)).nan_to_num(0, 0, 0).round()
            self._scales[slots] = peaks[..., 0] / 127
        self._codes[slots] = heads.to(self._codes.dtype)

    def read(self, slots: _Slots) -> Tensor:
        codes = self._codes[slots]
        return codes if self._scales is None else codes * self._scales[slots][..., None]


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, heads: Heads) -> Tensor:
    """The three are [token, head, element], and `visible` is [query, key]."""
    q, k, v = (x.to(q.dtype).transpose(0, 1)[None] for x in (q, k, v))
    if heads.sinks is None and heads.soft_cap is None:
        mixed = functional.scaled_dot_product_attention(
            q, k, v, visible, scale=heads.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)
    k, v = (x[0].repeat_interleave(heads.num_heads // heads.num_kv_heads, 0) for x in (k, v))
    scores = (q[0] @ k.mT).float() * heads.scale
    if heads.soft_cap:
        scores = heads.soft_cap * torch.tanh(scores / heads.soft_cap)
    scores = scores.where(visible, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, len(visible), 1)], dim=2)
    return (scores.softmax(dim=2)[..., : v.shape[1]].to(v.dtype) @ v).transpose(0, 1)


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
