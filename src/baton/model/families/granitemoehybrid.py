"""Granite 4: Mamba 2 in most layers, and any experts beside a shared MLP."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.builders import recurrent
from baton.model.families import granite, granitemoe
from baton.model.part_specs import MixerSpec, PartSpec
from baton.model.spec import ModelSpec, TensorNames

ARCHITECTURES = ("GraniteMoeHybridForCausalLM",)

_SHARED = (
    (r"\.shared_mlp\.input_linear\b", ".shared_mlp.gate_up_proj"),
    (r"\.shared_mlp\.output_linear\b", ".shared_mlp.down_proj"),
)


def describe(config: build.Config) -> ModelSpec:
    kinds = build.layer_types(config, "linear_attention", "full_attention")
    spec = granite.describe_with(config, _ffn(config), [_mixer(config, kind) for kind in kinds])
    return replace(spec, names=TensorNames((*_SHARED, *granitemoe.NAMES.renames)))


def _mixer(config: build.Config, kind: str) -> MixerSpec:
    if kind == "full_attention":
        return granite.attention(config, has_rope=config.position_embedding_type == "rope")
    return recurrent.mamba2(config)


def _ffn(config: build.Config) -> PartSpec:
    mlp = build.mlp(config, name="shared_mlp", width=config.shared_intermediate_size)
    mlp = replace(mlp, gate_up=build.stack(mlp.gate_up, "shared_mlp.gate_up_proj"))
    if not config.num_local_experts:
        return mlp
    return replace(build.experts(config, config.intermediate_size), shared=mlp)
