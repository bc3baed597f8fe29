"""Builds the specs of the recurrent mixers."""

from dataclasses import replace
from typing import Any

from baton.errors import Unsupported
from baton.model import builders as build
from baton.model.part_specs import LinearAttentionSpec
from baton.model.tensor_specs import LinearSpec, Projection, Split

_MAX_TAPS = 16


def convolution(channels: Projection, num_taps: int, has_bias: bool) -> LinearSpec:
    if not 2 <= num_taps <= _MAX_TAPS:
        raise Unsupported(f"a convolution over {num_taps} positions")
    return LinearSpec((channels,), num_taps, bool(has_bias), Split.OUTPUTS)


def delta_rule(config: build.Config, *, is_interleaved: bool) -> LinearAttentionSpec:
    """An interleaved checkpoint has two projections, whose sections repeat for each key head."""
    num_heads, num_key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    _check(config, num_heads, num_key_heads, "hidden_act")
    keys, values = num_key_heads * key_dim, num_heads * value_dim
    name, qkv = "linear_attn.in_proj_", (keys, keys, values)
    replicated = (0, 1) if num_key_heads == 1 else ()
    projections: tuple[Projection, ...] = (
        Projection(name + "qkv", qkv, replicated=replicated),
        Projection(name + "z", (values,)),
        Projection(name + "b", (num_heads,)),
        Projection(name + "a", (num_heads,)),
    )
    if is_interleaved:
        projections = (
            Projection(name + "qkvz", (*qkv, values), num_key_heads, replicated),
            Projection(name + "ba", (num_heads, num_heads), num_key_heads),
        )
    channels = Projection("linear_attn.conv1d", qkv, replicated=replicated)
    return LinearAttentionSpec(
        prefix="linear_attn.",
        is_delta=True,
        num_heads=num_heads,
        num_key_heads=num_key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        input=LinearSpec(projections, config.hidden_size, False, Split.OUTPUTS),
        convolution=convolution(channels, config.linear_conv_kernel_dim, False),
        norm=build.norm(config, "linear_attn.norm", value_dim),
        output=build.linear(
            {"linear_attn.out_proj": config.hidden_size}, values, False, Split.INPUTS
        ),
    )


def mamba2(config: build.Config) -> LinearAttentionSpec:
    """Mamba's C, B and x are the q, k and v of linear attention. A checkpoint has them reversed."""
    is_nemotron = config.model_type == "nemotron_h"

    def read(in_granite: str, in_nemotron: str) -> Any:
        return getattr(config, in_nemotron if is_nemotron else in_granite)

    num_heads, head_dim = (
        read("mamba_n_heads", "mamba_num_heads"),
        read("mamba_d_head", "mamba_head_dim"),
    )
    num_groups, state_size = (
        read("mamba_n_groups", "n_groups"),
        read("mamba_d_state", "ssm_state_size"),
    )
    num_taps, has_bias = (
        read("mamba_d_conv", "conv_kernel"),
        bool(read("mamba_proj_bias", "use_bias")),
    )
    has_convolution_bias = read("mamba_conv_bias", "use_conv_bias")
    _check(config, num_heads, num_groups, "mamba_hidden_act" if is_nemotron else "hidden_act")
    keys, values, is_single = num_groups * state_size, num_heads * head_dim, num_groups == 1
    sections = values, values, keys, keys, num_heads  # z, x, B, C and dt
    projection = Projection("mamba.in_proj", sections, replicated=(2, 3) if is_single else ())
    channels = Projection("mamba.conv1d", sections[1:4], replicated=(1, 2) if is_single else ())
    least, most = config.time_step_limit or (0, "inf")
    return LinearAttentionSpec(
        prefix="mamba.",
        is_delta=False,
        num_heads=num_heads,
        num_key_heads=num_groups,
        key_dim=state_size,
        value_dim=head_dim,
        input=LinearSpec(
            (projection,), config.hidden_size, has_bias, Split.OUTPUTS, (3, 2, 1, 0, 4)
        ),
        convolution=replace(convolution(channels, num_taps, has_convolution_bias), order=(2, 1, 0)),
        norm=build.norm(config, "mamba.norm", values),
        step_limits=(float(least), float(most)),
        output=build.linear({"mamba.out_proj": config.hidden_size}, values, has_bias, Split.INPUTS),
    )


def _check(config: build.Config, num_heads: int, num_key_heads: int, option: str) -> None:
    if num_key_heads < 1 or num_heads % num_key_heads:
        raise Unsupported(f"a recurrent layer with {num_heads} heads in {num_key_heads} groups")
    if (activation := getattr(config, option)) not in ("silu", "swish"):
        raise Unsupported(f"{option} {activation!r} in a recurrent layer")
