"""The parts of a layer as plain data. `model.parts` has a class that runs each kind.

A *mixer* combines positions, and so has a cache. The other parts work on each position alone.
"""

import math
from dataclasses import dataclass, fields

from baton.cache_spec import CacheGroup, Plane, entry_group, key_value_planes, latent_planes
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

    def cache_groups(self, layer: int, dtype: str) -> list[CacheGroup]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv: LinearSpec
    scale: float  # of the scores
    soft_cap: float | None = None  # The scaled scores become cap * tanh(scores / cap).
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

    def cache_groups(self, layer: int, dtype: str) -> list[CacheGroup]:
        planes = key_value_planes(self.num_kv_heads, self.head_dim, dtype)
        return [CacheGroup(planes, self.window, (layer,))] if self.kv_layer is None else []


@dataclass(frozen=True, kw_only=True)
class CompressorSpec(PartSpec):
    """Pools each `ratio` tokens into one entry."""

    plane: str  # of the cache
    ratio: int
    overlaps: bool  # An entry then pools the previous group of tokens too.
    input: LinearSpec  # gives the values, and then their gates
    bias: str  # on the gates, by a token's place in its group
    norm: NormSpec

    @property
    def num_parts(self) -> int:
        """The entries to which a token contributes."""
        return 1 + self.overlaps


@dataclass(frozen=True, kw_only=True)
class IndexerSpec(PartSpec):
    """Chooses the entries to which a query attends. Its keys come from `key` or a compressor."""

    top_k: int
    head_dim: int
    query: LinearSpec  # from the attention's low-rank query
    weights: LinearSpec  # gives the weight of each head's score
    key: LinearSpec | None = None
    key_norm: NormSpec | None = None  # a layer norm, with a bias
    pairs_neighbours: bool = True
    compressor: CompressorSpec | None = None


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
    is_sparse: bool = False  # A query attends only to the tokens that an indexer has chosen:
    indexer: IndexerSpec | None = None  # this one, or else that of the last layer that had one.

    @property
    def divisible(self) -> int:
        return self.num_heads

    def cache_groups(self, layer: int, dtype: str) -> list[CacheGroup]:
        width = self.rotary_dim + self.latent_norm.width
        if not self.is_sparse:
            return [CacheGroup(latent_planes(width, dtype), None, (layer,))]
        index = [entry_group("index", self.indexer.head_dim, dtype, layer)] if self.indexer else []
        return [entry_group("sparse latent", width, dtype, layer), *index]


@dataclass(frozen=True, kw_only=True)
class CompressedSpec(MixerSpec):
    """Attention with one key head, over the tokens in its window and over any pooled entries."""

    num_heads: int
    head_dim: int
    input: LinearSpec  # gives the low-rank query, and the key
    query_norm: NormSpec  # on the low-rank query
    key_norm: NormSpec
    query: LinearSpec
    head_norm: NormSpec  # on each query head
    sinks: str
    compressor: CompressorSpec | None
    indexer: IndexerSpec | None  # Without one, a query attends to all pooled entries.
    num_groups: int  # `grouped_output` narrows each group of heads by itself, before `output`.
    grouped_output: str

    @property
    def divisible(self) -> int:
        return self.num_groups

    def cache_groups(self, layer: int, dtype: str) -> list[CacheGroup]:
        groups = [entry_group("recent", self.head_dim, dtype, layer, self.window)]
        for own in (part for part in self.parts if isinstance(part, CompressorSpec)):
            width, count = own.norm.width, own.num_parts
            groups += [
                entry_group(own.plane, width, dtype, layer, ratio=own.ratio),
                entry_group(
                    f"{own.plane} inputs", 2 * count * width, dtype, layer, count * own.ratio
                ),
            ]
        return groups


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

    def cache_groups(self, layer: int, dtype: str) -> list[CacheGroup]:
        return [CacheGroup(tuple(self.state_planes()), None, (layer,), table=None)]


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
    choice_table: str | None = None  # It names the experts of each token id, in the router's stead.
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
class StreamsSpec:
    """How a block, or the head, is connected to several residual streams."""

    prefix: str  # of the tensors fn, base and scale
    count: int
    norm: NormSpec  # over all streams
    eps: float
    num_iterations: int  # of Sinkhorn's method; 0 for the head, which only reads


@dataclass(frozen=True)
class BlockSpec:
    """A part with its norms. It adds post_norm(part(norm(x))) to the residual stream x."""

    norm: NormSpec | None
    part: PartSpec
    post_norm: NormSpec | None = None
    scalar: str | None = None  # This tensor's one number then multiplies the whole stream.
    streams: StreamsSpec | None = None


@dataclass(frozen=True, kw_only=True)
class SumSpec(PartSpec):
    """Blocks side by side. It is the sum of what each would add."""

    blocks: tuple[BlockSpec, ...]

    @property
    def parts(self) -> list[PartSpec]:
        return [self, *(part for block in self.blocks for part in block.part.parts)]
