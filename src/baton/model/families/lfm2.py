"""LFM2: a short gated convolution in most layers."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.builders import recurrent
from baton.model.part_specs import GatedConvolutionSpec, MixerSpec
from baton.model.spec import ModelSpec, TensorNames
from baton.model.tensor_specs import LinearSpec, Projection, Split

ARCHITECTURES = ("Lfm2ForCausalLM",)

_NAMES = TensorNames(
    renames=(
        (r"^model\.embedding_norm\.", "model.norm."),
        (r"\.operator_norm\.", ".input_layernorm."),
        (r"\.ffn_norm\.", ".post_attention_layernorm."),
        (r"\.self_attn\.out_proj\b", ".self_attn.o_proj"),
        (r"\.([qk])_layernorm\.", r".\1_norm."),
        (r"\.feed_forward\.w1\b", ".mlp.gate_proj"),
        (r"\.feed_forward\.w2\b", ".mlp.down_proj"),
        (r"\.feed_forward\.w3\b", ".mlp.up_proj"),
    )
)


def describe(config: build.Config) -> ModelSpec:
    config.rms_norm_eps, config.hidden_act = config.norm_eps, "silu"
    mlp = build.mlp(config, width=_find_width(config))
    mixers = (_mixer(config, kind) for kind in build.layer_types(config, "conv", "full_attention"))
    spec = build.model(config, (build.layer(config, mixer, mlp) for mixer in mixers))
    return replace(spec, names=_NAMES)


def _mixer(config: build.Config, kind: str) -> MixerSpec:
    if kind == "full_attention":
        return build.attention(config, head_norms=True)
    width, bias = config.hidden_size, config.conv_bias
    channels = Projection("conv.conv", (width,))
    return GatedConvolutionSpec(
        input=LinearSpec((Projection("conv.in_proj", (width,) * 3),), width, bias, Split.OUTPUTS),
        convolution=recurrent.convolution(channels, config.conv_L_cache, bias),
        output=build.linear({"conv.out_proj": width}, width, bias, Split.INPUTS),
    )


def _find_width(config: build.Config) -> int:
    """The config may give the width of an MLP without a gate that has as many weights."""
    width: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return width
    if config.block_ffn_dim_multiplier is None:
        return 2 * width // 3
    width = int(2 * width // 3 * config.block_ffn_dim_multiplier)
    return width + -width % int(config.block_multiple_of)
