"""GLM-4.5 and its successors: dense first layers, then routed experts beside a shared one."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.part_specs import ExpertsSpec, MixerSpec
from baton.model.spec import ModelSpec, TensorNames

ARCHITECTURES = ("Glm4MoeForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(
        config,
        qkv_bias=config.attention_bias,
        head_norms=config.use_qk_norm,
        may_rotate_partly=True,
    )
    count, num_dense = config.num_hidden_layers, config.first_k_dense_replace
    return describe_with(config, attention, [index < num_dense for index in range(count)])


def describe_with(config: build.Config, mixer: MixerSpec, are_dense: list[bool]) -> ModelSpec:
    ffns = (build.mlp(config) if is_dense else _experts(config) for is_dense in are_dense)
    spec = build.model(config, (build.layer(config, mixer, ffn) for ffn in ffns))
    # The layers after the last are for multi-token prediction, which Baton does not use.
    count = len(are_dense)
    drafting = range(count, count + (getattr(config, "num_nextn_predict_layers", None) or 0))
    return replace(
        spec, names=TensorNames(unused=tuple(rf"^model\.layers\.{i}\." for i in drafting))
    )


def _experts(config: build.Config) -> ExpertsSpec:
    width = config.moe_intermediate_size * config.n_shared_experts
    shared = build.mlp(config, name="mlp.shared_experts", width=width) if width else None
    return replace(build.sigmoid_experts(config), shared=shared)
