"""Maps the names in checkpoints and adapters to one rank's packed matrices."""

from dataclasses import dataclass
from typing import Generic, Protocol

import torch
from torch import Tensor

from baton.kernels.interface import Attention, Kernels, Matrix, Norm, Plan
from baton.model.adapters import Factors
from baton.model.config import ModelConfig
from baton.model.shards import Shard

_OUTPUTS, _INPUTS = 0, 1
_SITES = {  # The projections that make up each matrix, and what tensor shards divide.
    "qkv": (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), _OUTPUTS),
    "output": (("self_attn.o_proj",), _INPUTS),
    "gate_up": (("mlp.gate_proj", "mlp.up_proj"), _OUTPUTS),
    "down": (("mlp.down_proj",), _INPUTS),
}


class TensorSource(Protocol):
    def __call__(self, name: str, *shape: int) -> Tensor: ...


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class LowRank(Generic[Matrix]):
    """b(a(x)) adds to one matrix's product."""

    a: Matrix
    b: Matrix
    rank: int
    num_outputs: int


PackedAdapter = dict[tuple[int, str], LowRank[Matrix]]
"""By the layer's index in its stage and the matrix's name in `Layer`."""


class Loader(Generic[Matrix, Plan]):
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels[Matrix, Plan],
        take: TensorSource,
        dtype: torch.dtype,
        shard: Shard,
    ) -> None:
        self._config = config
        self._kernels = kernels
        self._take = take
        self._dtype = dtype
        self._shard = shard
        self._shapes = config.projections()

    def layer(self, index: int) -> Layer[Matrix]:
        c, own, layer = self._config, self._shard.narrow(self._config), f"model.layers.{index}"
        return Layer(
            attention_norm=self.norm(f"{layer}.input_layernorm", c.hidden_size),
            qkv=self._matrix(index, "qkv", c.qkv_bias),
            attention=Attention(
                num_heads=own.num_heads,
                num_kv_heads=own.num_kv_heads,
                head_dim=c.head_dim,
                window=c.windows[index],
                q_norm=self.norm(f"{layer}.self_attn.q_norm", c.head_dim) if c.qk_norm else None,
                k_norm=self.norm(f"{layer}.self_attn.k_norm", c.head_dim) if c.qk_norm else None,
            ),
            output=self._matrix(index, "output", c.output_bias),
            mlp_norm=self.norm(f"{layer}.post_attention_layernorm", c.hidden_size),
            gate_up=self._matrix(index, "gate_up", c.mlp_bias),
            down=self._matrix(index, "down", c.mlp_bias),
        )

    def table(self, name: str) -> Matrix:
        weight = self._take(f"{name}.weight", self._config.vocab_size, self._config.hidden_size)
        return self._kernels.pack(weight.to(self._dtype))

    def norm(self, name: str, width: int) -> Norm:
        weight = self._take(f"{name}.weight", width)
        weight = weight.to(self._kernels.device, self._kernels.dtype, copy=True)
        return Norm(weight, self._config.norm_eps)

    def _matrix(self, index: int, site: str, has_bias: bool) -> Matrix:
        (names, dim), cut = _projections(index, site), self._shard.cut
        wholes = (self._take(f"{name}.weight", *self._shapes[name]) for name in names)
        weights = [cut(weight, dim).to(self._dtype) for weight in wholes]
        bias = None
        if has_bias:
            biases = [self._take(f"{name}.bias", self._shapes[name][0]) for name in names]
            if dim == _OUTPUTS:
                bias = torch.cat([cut(part, dim) for part in biases])
            elif self._shard.tensor_index == 0:  # The shards' products are summed.
                bias = biases[0]
        if site == "gate_up":
            return self._kernels.pack_gated(weights[0], weights[1], bias)
        return self._kernels.pack(torch.cat(weights), bias)


def pack_adapter(
    factors: Factors, config: ModelConfig, kernels: Kernels[Matrix, Plan], shard: Shard
) -> PackedAdapter[Matrix]:
    """Where projections share a matrix, their A's are stacked and their B's lie on a diagonal."""
    shapes, packed = config.projections(), {}
    for own_index, index in enumerate(shard.layers(config)):
        for site in _SITES:
            names, dim = _projections(index, site)
            if not any(name in factors for name in names):
                continue
            pairs = [factors.get(name) or _no_factors(*shapes[name]) for name in names]
            a = torch.cat([shard.cut(a, dim) if dim == _INPUTS else a for a, _ in pairs])
            b = torch.block_diag(*(shard.cut(b, dim) if dim == _OUTPUTS else b for _, b in pairs))
            packed[own_index, site] = LowRank(kernels.pack(a), kernels.pack(b), len(a), len(b))
    return packed


def _projections(index: int, site: str) -> tuple[list[str], int]:
    names, dim = _SITES[site]
    return [f"model.layers.{index}.{name}" for name in names], dim


def _no_factors(num_outputs: int, num_inputs: int) -> tuple[Tensor, Tensor]:
    return torch.empty(0, num_inputs), torch.empty(num_outputs, 0)
