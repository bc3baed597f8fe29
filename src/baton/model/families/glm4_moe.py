"""GLM-4.5 and its successors: dense first layers, then routed experts beside a shared one."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import ExpertsSpec, ModelSpec, TensorNames

ARCHITECTURES = ("Glm4MoeForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(
        config,
        qkv_bias=config.attention_bias,
        head_norms=config.use_qk_norm,
        may_rotate_partly=True,
    )
    count, num_dense = config.num_hidden_layers, config.first_k_dense_replace
    ffns = (build.mlp(config) if index < num_dense else _experts(config) for index in range(count))
    spec = build.model(config, (build.layer(config, attention, ffn) for ffn in ffns))
    # The layers after the last are for multi-token prediction, which Baton does not use.
    drafting = range(count, count + (config.num_nextn_predict_layers or 0))
    return replace(
        spec, names=TensorNames(unused=tuple(rf"^model\.layers\.{i}\." for i in drafting))
    )


def _experts(config: build.Config) -> ExpertsSpec:
    width = config.moe_intermediate_size
    experts = build.experts(
        config,
        width,
        is_sigmoid=True,
        renormalize=config.norm_topk_prob,
        scale=float(config.routed_scaling_factor),
        num_groups=config.n_group,
        top_groups=config.topk_group,
    )
    shared = build.mlp(config, name="mlp.shared_experts", width=width * config.n_shared_experts)
    return replace(
        experts,
        choice_bias="mlp.gate.e_score_correction_bias",
        shared=shared if config.n_shared_experts else None,
    )
