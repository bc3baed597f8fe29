"""GLM-5: DeepSeek-V3.2, in which a layer may reuse the choice of an earlier layer's indexer."""

from dataclasses import replace

from baton.errors import Unsupported
from baton.model import builders as build
from baton.model.families import deepseek_v32, glm4_moe
from baton.model.spec import ModelSpec

ARCHITECTURES = ("GlmMoeDsaForCausalLM",)
OPTIONS = deepseek_v32.OPTIONS


def describe(config: build.Config) -> ModelSpec:
    if config.indexer_types[0] == "shared":
        raise Unsupported("indexer_types that begin with 'shared'")
    full = deepseek_v32.attention(config, pairs_neighbours=True)
    mixers = [replace(full, indexer=None) if k == "shared" else full for k in config.indexer_types]
    return glm4_moe.describe_with(config, mixers, glm4_moe.are_dense(config))
