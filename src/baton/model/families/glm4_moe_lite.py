"""GLM-4.7-Flash: GLM-4.5 with DeepSeek's latent attention."""

from baton.model import builders as build
from baton.model.families import deepseek_v3, glm4_moe
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Glm4MoeLiteForCausalLM",)
OPTIONS = deepseek_v3.OPTIONS


def describe(config: build.Config) -> ModelSpec:
    mixers = [deepseek_v3.attention(config)] * config.num_hidden_layers
    return glm4_moe.describe_with(config, mixers, glm4_moe.are_dense(config))
