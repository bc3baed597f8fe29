"""Builds the specs of the usual parts from a config's usual options.

A family calls these, and changes with `dataclasses.replace` what it does differently.
"""

from collections.abc import Iterable
from typing import Any

from baton.errors import Unsupported
from baton.kernels.options import GELU_TANH, SILU, Activation, Routing
from baton.model.rope import Options, read_rope
from baton.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Projection,
    Split,
)

Config = Any
"""One of transformers' config objects, which know each family's defaults and older spellings."""

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def model(config: Config, layers: Iterable[LayerSpec]) -> ModelSpec:
    layers = tuple(layers)
    if not layers or len(layers) != config.num_hidden_layers:
        raise Unsupported(f"num_hidden_layers {config.num_hidden_layers} with {len(layers)} layers")
    stretched = [layer.mixer.rope.stretched_context for layer in layers if layer.mixer.rope]
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        # Model cards tell users to add YaRN and to leave max_position_embeddings as it is.
        max_positions=max([config.max_position_embeddings, *stretched]),
        layers=layers,
        final_norm=norm(config, "model.norm"),
        tied_embeddings=config.tie_word_embeddings,
    )


def layer(config: Config, mixer: AttentionSpec, ffn: MlpSpec | ExpertsSpec) -> LayerSpec:
    before, between = norm(config, "input_layernorm"), norm(config, "post_attention_layernorm")
    return LayerSpec(mixer=mixer, ffn=ffn, mixer_norm=before, ffn_norm=between)


def norm(config: Config, name: str, width: int | None = None, offset: float = 0.0) -> NormSpec:
    return NormSpec(name, width or config.hidden_size, float(config.rms_norm_eps), offset)


def attention(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    window: int | None = None,
    head_norms: bool = False,
    rope: Options | None = None,  # in place of the config's rope_parameters
    may_rotate_partly: bool = False,  # Only some families have partial_rotary_factor.
) -> AttentionSpec:
    num_heads, hidden_size = config.num_attention_heads, config.hidden_size
    num_kv_heads = config.num_key_value_heads or num_heads
    head_dim = getattr(config, "head_dim", None) or hidden_size // num_heads
    rope = rope or config.rope_parameters
    if num_heads % num_kv_heads:
        raise Unsupported(
            f"num_attention_heads {num_heads} over num_key_value_heads {num_kv_heads}"
        )
    if head_dim % 2:
        raise Unsupported(f"head_dim {head_dim}, which is odd,")
    if (fraction := rope.get("partial_rotary_factor") or 1) != 1 and not may_rotate_partly:
        raise Unsupported(f"partial_rotary_factor {fraction}")
    if window is not None and window < 1:
        raise Unsupported(f"sliding_window {window}")
    positions = read_rope(rope, head_dim, config.max_position_embeddings)
    if divisors := getattr(config, "rope_divisors", None):  # Only a GGUF file has them.
        positions = positions.divided(divisors)
    queries, keys = num_heads * head_dim, num_kv_heads * head_dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        qkv=_linear(qkv, hidden_size, qkv_bias, Split.OUTPUTS),
        output=_linear({"self_attn.o_proj": hidden_size}, queries, output_bias, Split.INPUTS),
        scale=head_dim**-0.5,
        window=window,
        rope=positions,
        head_norms=query_key_norms(config, head_dim, head_dim) if head_norms else None,
    )


def query_key_norms(
    config: Config, query_width: int, key_width: int, offset: float = 0.0
) -> tuple[NormSpec, NormSpec]:
    return (
        norm(config, "self_attn.q_norm", query_width, offset),
        norm(config, "self_attn.k_norm", key_width, offset),
    )


def windows(config: Config) -> list[int | None]:
    """The sliding window of each layer, in a family whose config lists `layer_types`."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        raise Unsupported(f"layer_types {kind!r}")
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def mlp(
    config: Config,
    *,
    bias: bool = False,
    name: str = "mlp",
    width: int | None = None,
    activation_option: str = "hidden_act",
) -> MlpSpec:
    width, hidden_size = width or config.intermediate_size, config.hidden_size
    gate_up = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
    return MlpSpec(
        _linear(gate_up, hidden_size, bias, Split.OUTPUTS),
        _linear({f"{name}.down_proj": hidden_size}, width, bias, Split.INPUTS),
        _activation(config, activation_option),
    )


def experts(config: Config, width: int, **routing_options: Any) -> ExpertsSpec:
    """The keywords are fields of `Routing`."""
    count, routing = (
        config.num_local_experts,
        Routing(top_k=config.num_experts_per_tok, **routing_options),
    )
    size, rest = divmod(count, routing.num_groups)
    if rest or not 1 <= routing.top_groups <= routing.num_groups or (size < 2 and size < count):
        groups = f"topk_group {routing.top_groups} of n_group {routing.num_groups}"
        raise Unsupported(f"{groups} over {count} experts")
    if not 1 <= routing.top_k <= size * routing.top_groups:
        raise Unsupported(f"num_experts_per_tok {routing.top_k} of {size * routing.top_groups}")
    return ExpertsSpec(
        num_experts=count,
        hidden_size=config.hidden_size,
        width=width,
        activation=_activation(config, "hidden_act"),
        routing=routing,
    )


def _activation(config: Config, option: str) -> Activation:
    if (name := getattr(config, option)) not in _ACTIVATIONS:
        raise Unsupported(f"{option} {name!r}")
    return _ACTIVATIONS[name]


def _linear(outputs: dict[str, int], num_inputs: int, has_bias: bool, split: Split) -> LinearSpec:
    projections = tuple(Projection(name, (count,)) for name, count in outputs.items())
    return LinearSpec(projections, num_inputs, bool(has_bias), split)
