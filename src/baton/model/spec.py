"""A model as plain data. A family turns a config.json into a `ModelSpec`."""

import math
import re
from dataclasses import dataclass, field, replace

import xxhash

from baton.cache_spec import CacheSpec
from baton.model.part_specs import (
    AttentionSpec,
    BlockSpec,
    CompressorSpec,
    MixerSpec,
    PartSpec,
    StreamsSpec,
)
from baton.model.tensor_specs import LinearSpec, NormSpec


@dataclass(frozen=True)
class LayerSpec:
    blocks: tuple[BlockSpec, ...]  # usually a mixer and then an MLP; never two mixers

    @property
    def parts(self) -> list[PartSpec]:
        return [part for block in self.blocks for part in block.part.parts]

    @property
    def mixer(self) -> MixerSpec | None:
        return next((b.part for b in self.blocks if isinstance(b.part, MixerSpec)), None)


@dataclass(frozen=True)
class LayerInputsSpec:
    """Gives each token an input for each layer, from a table and from the token's embedding."""

    table: str
    projection: LinearSpec
    norm: NormSpec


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
class DrafterSpec:
    """A layer that was trained to guess the model's next tokens: MTP or EAGLE-3.

    At each position it takes the model's hidden state and the embedding of the next token, and
    predicts the token after that. It is numbered as the layer after the model's last.
    """

    method: str
    names: TensorNames
    layer: LayerSpec  # a mixer, and then an MLP or experts
    embedding_norm: NormSpec
    hidden_norm: NormSpec
    final_norm: NormSpec
    # It reads the inputs of these layers of the model. Without any, it reads what the head reads.
    taps: tuple[int, ...] = ()
    tap_norms: tuple[tuple[NormSpec, ...], ...] = ()  # Each round is norms side by side.
    merge: LinearSpec | None = None  # from the taps to its own hidden state
    # This turns the normed embedding and hidden state into the layer's input. Without it, the
    # mixer reads both, and the residual stream starts from the hidden state.
    fusion: LinearSpec | None = None
    starts_normed: bool = False  # The stream then starts from the normed hidden state.
    feeds_normed: bool = False  # The next guess takes the output after the final norm.
    head_size: int | None = None  # if it may have its own head, for a part of the vocabulary
    source: str | None = field(default=None, repr=False)  # its checkpoint, if not the model's

    @property
    def hidden_size(self) -> int:
        return self.hidden_norm.width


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
    logit_cap: float | None = None  # The logits become cap * tanh(logits / cap).
    layer_inputs: LayerInputsSpec | None = None
    streams: StreamsSpec | None = None  # If there are several, this is how the head reads them.
    names: TensorNames = field(default_factory=TensorNames)
    mtp: DrafterSpec | None = None  # what the checkpoint may have for multi-token prediction
    drafter: DrafterSpec | None = None  # the one that runs

    @property
    def all_layers(self) -> tuple[LayerSpec, ...]:
        return (*self.layers, self.drafter.layer) if self.drafter else self.layers

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.all_layers if layer.mixer]

    @property
    def stream_width(self) -> int:
        """The width of a row as it passes from one layer to the next."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    def fit_block_size(self, wanted: int) -> int:
        """The least size from `wanted` on at which no pooled entry spans two blocks."""
        parts = (part for mixer in self.mixers for part in mixer.parts)
        unit = math.lcm(*(part.ratio for part in parts if isinstance(part, CompressorSpec)))
        return wanted + -wanted % unit

    @property
    def has_only_attention(self) -> bool:
        return all(isinstance(mixer, AttentionSpec) for mixer in self.mixers)

    @property
    def short_context(self) -> int | None:
        """With long rope, a sequence that outgrows this length needs all its KV computed anew."""
        ropes = (layer.mixer.rope for layer in self.layers if layer.mixer)
        return next((rope.short_context for rope in ropes if rope and rope.short_context), None)

    @property
    def fingerprint(self) -> dict[str, str]:
        """Every option that affects the output, apart from the weights and the dtypes."""
        positions = (f"{mixer.rope}, window {mixer.window}" for mixer in self.mixers)
        computation = replace(self, max_positions=0, tied_embeddings=False, names=TensorNames())
        computation = replace(computation, mtp=None)
        return {
            "drafter": self.drafter.method if self.drafter else "none",
            "positions": " and ".join(dict.fromkeys(positions)),
            "model options": xxhash.xxh3_64_hexdigest(repr(computation).encode()),
        }

    def cache(self, dtype: str) -> CacheSpec:
        mixers = ((index, layer.mixer) for index, layer in enumerate(self.all_layers))
        groups = (g for i, mixer in mixers if mixer for g in mixer.cache_groups(i, dtype))
        return CacheSpec.arrange(tuple(groups))

    def adaptable_shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each projection that an adapter may change, by its name."""
        return (self.layer_inputs.projection.shapes if self.layer_inputs else {}) | {
            layer_prefix(index) + name: shape
            for index, layer in enumerate(self.layers)
            for part in layer.parts
            for linear in part.linears
            for name, shape in linear.shapes.items()
        }


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


def layer_of(tensor_name: str) -> int | None:
    match = re.match(r"model\.layers\.(\d+)\.", tensor_name)
    return int(match[1]) if match else None
