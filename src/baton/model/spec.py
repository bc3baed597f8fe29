"""A model as plain data: which parts its layers have, their sizes, and their tensors' names.

A family turns a config.json into a `ModelSpec`, and `model.parts` has a class that runs each kind
of part. Tensor names are relative to their layer, and are those that Llama uses wherever Llama has
such a tensor. `TensorNames` maps a checkpoint's names to them.
"""

import re
from dataclasses import dataclass, field, replace
from enum import Enum

import xxhash

from baton.cache_spec import CacheGroup, CacheSpec, key_value_planes
from baton.kernels.options import Activation, Routing
from baton.model.rope import Rope


class Split(Enum):
    """What the tensor shards divide. The value is the axis of the weight."""

    OUTPUTS = 0
    INPUTS = 1


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm, whose gain is its weight plus `offset`."""

    name: str
    width: int
    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Projection:
    """One weight in a checkpoint. It may stack sections, such as queries, keys and values."""

    name: str
    sections: tuple[int, ...]  # the number of outputs of each


@dataclass(frozen=True)
class LinearSpec:
    """Projections of one input, which run as one matrix."""

    projections: tuple[Projection, ...]
    num_inputs: int
    has_bias: bool
    split: Split

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {p.name: (sum(p.sections), self.num_inputs) for p in self.projections}


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv: LinearSpec
    output: LinearSpec
    scale: float  # of the scores
    window: int | None  # A token sees this many positions, its own included.
    rope: Rope | None
    head_norms: tuple[NormSpec, NormSpec] | None = None  # on each query head and each key head
    row_norms: tuple[NormSpec, NormSpec] | None = None  # on all query heads and all key heads
    sinks: str | None = None  # the tensor of attention sinks: one more softmax logit for each head
    # With (beta, period), queries grow by the factor 1 + beta * ln(1 + position // period).
    query_growth: tuple[float, int] | None = None

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        return self.qkv, self.output

    def cache_group(self, layer: int, dtype: str) -> CacheGroup:
        planes = key_value_planes(self.num_kv_heads, self.head_dim, dtype)
        return CacheGroup(planes, self.window, (layer,))


@dataclass(frozen=True)
class MlpSpec:
    """down(activation(gate(x), up(x)))"""

    gate_up: LinearSpec
    down: LinearSpec
    activation: Activation

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        return self.gate_up, self.down

    @property
    def widths(self) -> set[int]:
        return {self.down.num_inputs}


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts: a router gives each token a weighted sum of a few MLPs."""

    num_experts: int
    hidden_size: int
    width: int  # of each expert
    activation: Activation
    routing: Routing
    choice_bias: str | None = None  # It changes which experts are chosen, but not their weights.
    has_biases: bool = False  # on the router and on the experts
    is_input_major: bool = False  # Weights are [expert, input, output], gate and up interleaved.
    shared: MlpSpec | None = None  # It runs for every token.

    @property
    def linears(self) -> tuple[LinearSpec, ...]:
        return self.shared.linears if self.shared else ()

    @property
    def widths(self) -> set[int]:
        return {self.width} | (self.shared.widths if self.shared else set())


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The mixer combines positions, and the feed-forward part works on each position alone."""

    mixer: AttentionSpec
    ffn: MlpSpec | ExpertsSpec
    mixer_norm: NormSpec
    ffn_norm: NormSpec
    mixer_post_norm: NormSpec | None = None
    ffn_post_norm: NormSpec | None = None


@dataclass(frozen=True)
class TensorNames:
    """How the names in a checkpoint or an adapter differ from those in the spec."""

    renames: tuple[tuple[str, str], ...] = ()  # regular expressions and their replacements
    unused: tuple[str, ...] = ()  # These match tensors that play no part in generating text.

    def translate(self, name: str) -> str | None:
        """None for a tensor that is not used."""
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return None if any(re.search(pattern, name) for pattern in self.unused) else name


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_embeddings: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on what each part adds to the residual stream
    logit_divisor: float = 1.0
    names: TensorNames = field(default_factory=TensorNames)

    @property
    def short_context(self) -> int | None:
        """With long rope, a sequence that outgrows this length needs all its KV computed anew."""
        ropes = (layer.mixer.rope for layer in self.layers)
        return next((rope.short_context for rope in ropes if rope and rope.short_context), None)

    @property
    def fingerprint(self) -> dict[str, str]:
        """All that decides the output, besides the weights and the dtypes."""
        positions = (f"{layer.mixer.rope}, window {layer.mixer.window}" for layer in self.layers)
        computation = replace(self, max_positions=0, tied_embeddings=False, names=TensorNames())
        return {
            "positions": " and ".join(dict.fromkeys(positions)),
            "model options": xxhash.xxh3_64_hexdigest(repr(computation).encode()),
        }

    def cache(self, dtype: str) -> CacheSpec:
        groups = [layer.mixer.cache_group(index, dtype) for index, layer in enumerate(self.layers)]
        return CacheSpec.merge(groups)

    def adaptable_shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each projection that an adapter may change, by its name."""
        return {
            layer_prefix(index) + name: shape
            for index, layer in enumerate(self.layers)
            for linear in (*layer.mixer.linears, *layer.ffn.linears)
            for name, shape in linear.shapes.items()
        }


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


def layer_of(tensor_name: str) -> int | None:
    match = re.match(r"model\.layers\.(\d+)\.", tensor_name)
    return int(match[1]) if match else None
