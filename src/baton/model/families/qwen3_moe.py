"""Qwen3's mixtures of experts."""

from baton.model import builders as build
from baton.model.families import qwen3
from baton.model.spec import LayerSpec, ModelSpec

ARCHITECTURES = ("Qwen3MoeForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    return build.model(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: build.Config, index: int) -> LayerSpec:
    attention = qwen3.attention(config, config.sliding_window)
    is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    if is_dense or not config.num_local_experts:
        return build.layer(config, attention, build.mlp(config))
    experts = build.experts(config, config.moe_intermediate_size, renormalize=config.norm_topk_prob)
    return build.layer(config, attention, experts)
