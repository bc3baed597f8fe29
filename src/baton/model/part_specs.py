"""The parts of a layer as plain data. `model.parts` has a class that runs each kind.

A *mixer* combines positions, and so has a cache. The other parts work on each position alone.
"""

import math
from dataclasses import dataclass, fields

from baton.cache_spec import CacheGroup, Plane, key_value_planes, latent_planes
from baton.kernels.options import Activation, Routing
from baton.model.rope import Rope
from baton.model.tensor_specs import LinearSpec, NormSpec


@dataclass(frozen=True, kw_only=True)
class PartSpec:
    @property
    def parts(self) -> list["PartSpec"]:
        """This part, and all within it."""
        within = (getattr(self, field.name) for field in fields(self))
        return [self, *(p for own in within if isinstance(own, PartSpec) for p in own.parts)]

    @property
    def linears(self) -> list[LinearSpec]:
        """Its own matrices that an adapter may change."""
        within = (getattr(self, field.name) for field in fields(self))
        return [own for own in within if isinstance(own, LinearSpec)]

    @property
    def divisible(self) -> int:
        """The tensor-parallel size must divide this: a mixer's heads, or else a width."""
        return 0


@dataclass(frozen=True, kw_only=True)
class MixerSpec(PartSpec):
    output: LinearSpec
    rope: Rope | None = None
    window: int | None = None  # A token sees this many positions, its own included.

    def cache_group(self, layer: int, dtype: str) -> CacheGroup | None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv: LinearSpec
    scale: float  # of the scores
    head_norms: tuple[NormSpec, NormSpec] | None = None  # on each query head and each key head
    row_norms: tuple[NormSpec, NormSpec] | None = None  # on all query heads and all key heads
    value_norm: NormSpec | None = None  # on each value head
    sinks: str | None = None  # the tensor of attention sinks: one more softmax logit for each head
    # With (beta, period), queries grow by the factor 1 + beta * ln(1 + position // period).
    query_growth: tuple[float, int] | None = None
    is_gated: bool = False  # `qkv` ends with a gate, whose sigmoid multiplies the output.
    has_values: bool = True  # Otherwise the key projection serves for the values too.
    kv_layer: int | None = None  # It projects only queries, and reads this earlier layer's KV.

    @property
    def divisible(self) -> int:
        return self.num_kv_heads

    def cache_group(self, layer: int, dtype: str) -> CacheGroup | None:
        planes = key_value_planes(self.num_kv_heads, self.head_dim, dtype)
        return CacheGroup(planes, self.window, (layer,)) if self.kv_layer is None else None


@dataclass(frozen=True, kw_only=True)
class LatentSpec(MixerSpec):
    """Multi-head latent attention. A head's key is a plain part, and a rotary part that all share.

    The plain parts of the keys, and the values, are a product of the latent with `expansion`.
    """

    num_heads: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    compression: LinearSpec  # gives any low-rank query, the latent, and the key's rotary part
    latent_norm: NormSpec
    query_norm: NormSpec | None  # on the low-rank query
    query: LinearSpec
    expansion: str
    scale: float
    pairs_neighbours: bool  # Rotation pairs elements 2i and 2i + 1, not the two halves.

    @property
    def divisible(self) -> int:
        return self.num_heads

    def cache_group(self, layer: int, dtype: str) -> CacheGroup:
        planes = latent_planes(self.rotary_dim + self.latent_norm.width, dtype)
        return CacheGroup(planes, None, (layer,))


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(MixerSpec):
    """A mixer with a short convolution. Its inputs are the taps, and its outputs the channels."""

    input: LinearSpec
    convolution: LinearSpec

    @property
    def linears(self) -> list[LinearSpec]:
        return [self.input, self.output]

    def state_planes(self) -> list[Plane]:
        """The convolution's earlier inputs, with a plane for each section that shards divide."""
        num_kept = self.convolution.num_inputs - 1
        return [
            Plane(f"convolution {index}", (own.sections[index], num_kept), "float32", is_sharded)
            for own, index, is_sharded in self.convolution.sections()
        ]

    def cache_group(self, layer: int, dtype: str) -> CacheGroup:
        return CacheGroup(tuple(self.state_planes()), None, (layer,), table=None)


@dataclass(frozen=True, kw_only=True)
class GatedConvolutionSpec(RecurrentSpec):
    """output(c * convolution(b * x)), where the input gives b, c and x."""

    @property
    def divisible(self) -> int:
        return self.output.num_inputs


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(RecurrentSpec):
    """The gated delta rule or Mamba 2, as `Recurrence` in the kernels' interface defines them.

    The input gives q, k and v, which pass through the convolution, and then z, any b, and a.
    """

    prefix: str  # of the tensors A_log, dt_bias and D
    is_delta: bool
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    norm: NormSpec  # The delta rule's is on each head. Mamba's is on each key head's outputs.
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def divisible(self) -> int:
        return self.num_key_heads if self.num_key_heads > 1 else self.num_heads

    def state_planes(self) -> list[Plane]:
        shape = self.num_heads, self.key_dim, self.value_dim
        return [*super().state_planes(), Plane("state", shape, "float32")]


@dataclass(frozen=True, kw_only=True)
class MlpSpec(PartSpec):
    """down(activation(gate(x), up(x)))"""

    gate_up: LinearSpec
    down: LinearSpec
    activation: Activation

    @property
    def divisible(self) -> int:
        return self.down.num_inputs


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(PartSpec):
    """A mixture of experts: a router gives each token a weighted sum of a few MLPs."""

    num_experts: int
    hidden_size: int
    width: int  # of each expert
    activation: Activation
    routing: Routing
    choice_bias: str | None = None  # It changes which experts are chosen, but not their weights.
    scales: str | None = None  # a factor for each expert's weight
    has_biases: bool = False  # on the router and on the experts
    is_input_major: bool = False  # Weights are [expert, input, output], gate and up interleaved.
    router_norm: NormSpec | None = None
    expert_norm: NormSpec | None = None
    narrowing: LinearSpec | None = None  # The experts work on a narrower vector than the layer.
    widening: LinearSpec | None = None
    shared: MlpSpec | None = None  # It runs for every token.
    shared_gate: LinearSpec | None = None  # Its one output's sigmoid multiplies the shared expert.

    @property
    def divisible(self) -> int:
        return self.width


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec(PartSpec):
    """down(activation(gate(x), u)), where u is the token's own input for this layer."""

    gate: LinearSpec
    down: LinearSpec
    activation: Activation


@dataclass(frozen=True)
class BlockSpec:
    """A part with its norms. It adds post_norm(part(norm(x))) to the residual stream x."""

    norm: NormSpec | None
    part: PartSpec
    post_norm: NormSpec | None = None
    scalar: str | None = None  # This tensor's one number then multiplies the whole stream.


@dataclass(frozen=True, kw_only=True)
class SumSpec(PartSpec):
    """Blocks side by side. It is the sum of what each would add."""

    blocks: tuple[BlockSpec, ...]

    @property
    def parts(self) -> list[PartSpec]:
        return [self, *(part for block in self.blocks for part in block.part.parts)]
