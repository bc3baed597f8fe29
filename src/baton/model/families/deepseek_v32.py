"""DeepSeek-V3.2: DeepSeek-V3, with an indexer that chooses the tokens to which a query attends."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.builders import sparse
from baton.model.families import deepseek_v3, glm4_moe
from baton.model.part_specs import LatentSpec
from baton.model.spec import ModelSpec

ARCHITECTURES = ("DeepseekV32ForCausalLM",)
OPTIONS = deepseek_v3.OPTIONS


def describe(config: build.Config) -> ModelSpec:
    mixers = [attention(config, pairs_neighbours=False)] * config.num_hidden_layers
    return glm4_moe.describe_with(config, mixers, glm4_moe.are_dense(config))


def attention(config: build.Config, *, pairs_neighbours: bool) -> LatentSpec:
    """`pairs_neighbours` is about the indexer. The attention itself always pairs neighbours."""
    config.rope_interleave = True
    indexer = sparse.indexer(config, pairs_neighbours=pairs_neighbours)
    return replace(deepseek_v3.attention(config), is_sparse=True, indexer=indexer)
