"""Builds the specs of the usual parts from a config's usual options.

A family calls these, and changes with `dataclasses.replace` what it does differently.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from baton.errors import Unsupported
from baton.kernels.options import GELU_TANH, RELU_SQUARED, SILU, Activation, Routing, Scoring
from baton.model.part_specs import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    MixerSpec,
    MlpSpec,
    PartSpec,
    RecurrentSpec,
)
from baton.model.rope import Options, Rope, read_rope
from baton.model.spec import LayerSpec, ModelSpec
from baton.model.tensor_specs import LinearSpec, NormSpec, Projection, Split

Config = Any
"""One of transformers' config objects, which know each family's defaults and older spellings."""

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
_ACTIVATIONS |= {"relu2": RELU_SQUARED}


def model(config: Config, layers: Iterable[LayerSpec]) -> ModelSpec:
    layers = tuple(layers)
    if not layers or len(layers) != config.num_hidden_layers:
        raise Unsupported(f"num_hidden_layers {config.num_hidden_layers} with {len(layers)} layers")
    mixers = [layer.mixer for layer in layers if layer.mixer]
    if all(isinstance(mixer, RecurrentSpec) for mixer in mixers):
        raise Unsupported("a model without any attention layer")
    stretched = [mixer.rope.stretched_context for mixer in mixers if mixer.rope]
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        # Model cards tell users to add YaRN and to leave max_position_embeddings as it is.
        max_positions=max([config.max_position_embeddings, *stretched]),
        layers=layers,
        final_norm=norm(config, "model.norm"),
        tied_embeddings=config.tie_word_embeddings,
    )


def layer(config: Config, mixer: MixerSpec, ffn: PartSpec, norm_offset: float = 0.0) -> LayerSpec:
    names = "input_layernorm", "post_attention_layernorm"
    before, between = (norm(config, name, offset=norm_offset) for name in names)
    return LayerSpec((BlockSpec(before, mixer), BlockSpec(between, ffn)))


def norm(
    config: Config, name: str | None, width: int | None = None, offset: float = 0.0
) -> NormSpec:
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
    has_rope: bool = True,
) -> AttentionSpec:
    num_heads, hidden_size = config.num_attention_heads, config.hidden_size
    num_kv_heads = config.num_key_value_heads or num_heads
    head_dim = getattr(config, "head_dim", None) or hidden_size // num_heads
    if num_heads % num_kv_heads:
        raise Unsupported(
            f"num_attention_heads {num_heads} over num_key_value_heads {num_kv_heads}"
        )
    if head_dim % 2:
        raise Unsupported(f"head_dim {head_dim}, which is odd,")
    if window is not None and window < 1:
        raise Unsupported(f"sliding_window {window}")
    positions = rotation(config, head_dim, rope, may_rotate_partly) if has_rope else None
    queries, keys = num_heads * head_dim, num_kv_heads * head_dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        qkv=linear(qkv, hidden_size, qkv_bias, Split.OUTPUTS),
        output=linear({"self_attn.o_proj": hidden_size}, queries, output_bias, Split.INPUTS),
        scale=head_dim**-0.5,
        window=window,
        rope=positions,
        head_norms=query_key_norms(config, head_dim, head_dim) if head_norms else None,
    )


def gated_attention(config: Config, norm_offset: float) -> AttentionSpec:
    """The query projection has each head's query, and then a gate for that head's output."""
    bias = config.attention_bias
    spec = attention(config, qkv_bias=bias, output_bias=bias, may_rotate_partly=True)
    query, *others = spec.qkv.projections
    query = replace(query, sections=query.sections * 2, num_rounds=spec.num_heads)
    return replace(
        spec,
        qkv=replace(spec.qkv, projections=(query, *others), order=(0, 2, 3, 1)),
        head_norms=query_key_norms(config, spec.head_dim, spec.head_dim, norm_offset),
        is_gated=True,
    )


def rotation(
    config: Config, head_dim: int, options: Options | None = None, may_be_partial: bool = False
) -> Rope:
    options = options or config.rope_parameters
    if (fraction := options.get("partial_rotary_factor") or 1) != 1 and not may_be_partial:
        raise Unsupported(
            f"partial_rotary_factor {fraction} with rope_type {options.get('rope_type')}"
        )
    rope = read_rope(options, head_dim, config.max_position_embeddings)
    divisors = options.get("divisors") or getattr(config, "rope_divisors", None)
    return rope.divided(divisors) if divisors else rope  # Only a GGUF file has them.


def query_key_norms(
    config: Config, query_width: int, key_width: int, offset: float = 0.0
) -> tuple[NormSpec, NormSpec]:
    return (
        norm(config, "self_attn.q_norm", query_width, offset),
        norm(config, "self_attn.k_norm", key_width, offset),
    )


def windows(config: Config) -> list[int | None]:
    """The sliding window of each layer, in a family whose config lists `layer_types`."""
    if not getattr(config, "layer_types", None):
        return [config.sliding_window] * config.num_hidden_layers
    kinds = layer_types(config, "full_attention", "sliding_attention")
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def layer_types(config: Config, *known: str) -> list[str]:
    for kind in sorted(set(config.layer_types) - set(known)):
        raise Unsupported(f"layer_types {kind!r}")
    return list(config.layer_types)


def mlp(
    config: Config,
    *,
    bias: bool = False,
    name: str = "mlp",
    width: int | None = None,
    activation_option: str = "hidden_act",
) -> MlpSpec:
    width, hidden_size = width or config.intermediate_size, config.hidden_size
    function = activation(config, activation_option)
    inputs = ("gate_proj", "up_proj") if function.is_gated else ("up_proj",)
    return MlpSpec(
        gate_up=linear(
            {f"{name}.{own}": width for own in inputs}, hidden_size, bias, Split.OUTPUTS
        ),
        down=linear({f"{name}.down_proj": hidden_size}, width, bias, Split.INPUTS),
        activation=function,
    )


def experts(
    config: Config, width: int, activation_option: str = "hidden_act", **routing_options: Any
) -> ExpertsSpec:
    """The other keywords are fields of `Routing`."""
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
        activation=activation(config, activation_option),
        routing=routing,
    )


def sigmoid_experts(config: Config, activation_option: str = "hidden_act") -> ExpertsSpec:
    """DeepSeek's router, which GLM and Nemotron have too. It chooses within the best groups."""
    spec = experts(
        config,
        config.moe_intermediate_size,
        activation_option,
        scoring=Scoring.sigmoid,
        renormalize=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )
    return replace(spec, choice_bias="mlp.gate.e_score_correction_bias")


def activation(config: Config, option: str) -> Activation:
    """Only Nemotron's MLPs, which name theirs in mlp_hidden_act, have no gate."""
    name = getattr(config, option)
    if name not in _ACTIVATIONS or _ACTIVATIONS[name].is_gated == (option == "mlp_hidden_act"):
        raise Unsupported(f"{option} {name!r}")
    return _ACTIVATIONS[name]


def linear(outputs: dict[str, int], num_inputs: int, has_bias: bool, split: Split) -> LinearSpec:
    projections = tuple(Projection(name, (count,)) for name, count in outputs.items())
    return LinearSpec(projections, num_inputs, bool(has_bias), split)


def stack(spec: LinearSpec, name: str) -> LinearSpec:
    """The same matrix, in a checkpoint that has all its projections in one tensor."""
    sections = tuple(size for projection in spec.projections for size in projection.sections)
    return replace(spec, projections=(Projection(name, sections),))
