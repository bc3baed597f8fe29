"""A model as plain data. A family turns a config.json into a `ModelSpec`."""

import re
from dataclasses import dataclass, field, replace

import xxhash

from baton.cache_spec import CacheSpec
from baton.model.part_specs import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    MixerSpec,
    PartSpec,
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
    names: TensorNames = field(default_factory=TensorNames)

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer]

    @property
    def has_only_attention(self) -> bool:
        return all(isinstance(mixer, AttentionSpec) for mixer in self.mixers)

    @property
    def has_fixed_launches(self) -> bool:
        """Whether a pass launches the same kernels for any batch, so a CUDA graph can record it."""
        parts = (part for layer in self.layers for part in layer.parts)
        return self.has_only_attention and not any(isinstance(part, ExpertsSpec) for part in parts)

    @property
    def short_context(self) -> int | None:
        """With long rope, a sequence that outgrows this length needs all its KV computed anew."""
        ropes = (mixer.rope for mixer in self.mixers)
        return next((rope.short_context for rope in ropes if rope and rope.short_context), None)

    @property
    def fingerprint(self) -> dict[str, str]:
        """All that decides the output, besides the weights and the dtypes."""
        positions = (f"{mixer.rope}, window {mixer.window}" for mixer in self.mixers)
        computation = replace(self, max_positions=0, tied_embeddings=False, names=TensorNames())
        return {
            "positions": " and ".join(dict.fromkeys(positions)),
            "model options": xxhash.xxh3_64_hexdigest(repr(computation).encode()),
        }

    def cache(self, dtype: str) -> CacheSpec:
        mixers = ((index, layer.mixer) for index, layer in enumerate(self.layers))
        groups = (mixer.cache_group(index, dtype) for index, mixer in mixers if mixer)
        return CacheSpec.arrange(filter(None, groups))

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
