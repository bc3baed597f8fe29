"""Qwen3-Next: the gated delta rule in most layers, and gated attention in the others."""

from collections.abc import Sequence
from dataclasses import replace

from baton.model import builders as build
from baton.model import multimodal
from baton.model.builders import drafters, recurrent
from baton.model.part_specs import PartSpec
from baton.model.spec import ModelSpec, TensorNames
from baton.model.tensor_specs import Split

ARCHITECTURES = ("Qwen3NextForCausalLM",)

_NORM_OFFSET = 1.0  # Each norm but the delta rule's stores its gain minus one.


def describe(config: build.Config) -> ModelSpec:
    ffns = [_ffn(config, index) for index in range(config.num_hidden_layers)]
    return describe_with(config, ffns, is_interleaved=True)


def describe_with(
    config: build.Config, ffns: Sequence[PartSpec], *, is_interleaved: bool
) -> ModelSpec:
    mixers = {
        "full_attention": build.gated_attention(config, _NORM_OFFSET),
        "linear_attention": recurrent.delta_rule(config, is_interleaved=is_interleaved),
    }
    pairs = zip(build.layer_types(config, *mixers), ffns, strict=True)
    layers = (build.layer(config, mixers[kind], ffn, _NORM_OFFSET) for kind, ffn in pairs)
    spec = replace(
        build.model(config, layers),
        final_norm=build.norm(config, "model.norm", offset=_NORM_OFFSET),
        # A text model that was saved from a multimodal one keeps that one's names.
        names=TensorNames(multimodal.RENAMES, unused=(r"^mtp\.", multimodal.TOWERS)),
    )
    last = build.layer(config, mixers["full_attention"], ffns[-1], _NORM_OFFSET)
    prefix = r"mtp\.(layers\.0\.|(?!layers))"
    return replace(spec, mtp=drafters.mtp(spec, last, prefix, drafters.QWEN_MTP))


def experts(config: build.Config, *, renormalize: bool) -> PartSpec:
    config.num_local_experts, width = config.num_experts, config.shared_expert_intermediate_size
    return replace(
        build.experts(config, config.moe_intermediate_size, renormalize=renormalize),
        shared=build.mlp(config, name="mlp.shared_expert", width=width),
        shared_gate=build.linear(
            {"mlp.shared_expert_gate": 1}, config.hidden_size, False, Split.NOTHING
        ),
    )


def _ffn(config: build.Config, index: int) -> PartSpec:
    is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    if is_dense or not config.num_experts:
        return build.mlp(config)
    return experts(config, renormalize=config.norm_topk_prob)
