"""DeepSeek-V4: compressed attention, several residual streams, and experts chosen by token id."""

from dataclasses import replace

from baton.errors import Unsupported
from baton.kernels.options import Scoring
from baton.model import builders as build
from baton.model.builders import sparse
from baton.model.part_specs import ExpertsSpec
from baton.model.spec import LayerSpec, ModelSpec, TensorNames

ARCHITECTURES = ("DeepseekV4ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
    return replace(
        build.model(config, (_layer(config, *pair) for pair in kinds)),
        streams=sparse.streams(config, "model.hc_head.hc_", is_for_head=True),
        names=TensorNames(sparse.V4_RENAMES, unused=(r"(^|\.)mtp\.",)),
    )


def _layer(config: build.Config, kind: str, mlp_kind: str) -> LayerSpec:
    mixer = sparse.compressed_attention(config, kind)
    blocks = build.layer(config, mixer, _experts(config, is_hashed=mlp_kind == "hash_moe")).blocks
    pairs = zip(blocks, ("attn_hc.", "ffn_hc."), strict=True)
    return LayerSpec(tuple(replace(b, streams=sparse.streams(config, name)) for b, name in pairs))


def _experts(config: build.Config, *, is_hashed: bool) -> ExpertsSpec:
    if config.scoring_func not in Scoring.__members__:
        raise Unsupported(f"scoring_func {config.scoring_func!r}")
    scoring, scale = Scoring[config.scoring_func], float(config.routed_scaling_factor)
    spec = build.experts(config, config.moe_intermediate_size, scoring=scoring, scale=scale)
    clipped = replace(spec.activation, limit=float(config.swiglu_limit))
    shared = build.mlp(config, bias=config.mlp_bias, name="mlp.shared_experts")
    return replace(
        spec,
        activation=clipped,
        shared=replace(shared, activation=clipped),
        choice_bias=None if is_hashed else "mlp.gate.e_score_correction_bias",
        choice_table="mlp.gate.tid2eid" if is_hashed else None,
    )
