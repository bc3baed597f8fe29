"""MiniMax-M2: Mixtral with a sigmoid router, and with norms across all heads."""

from dataclasses import replace

from baton.kernels.options import Scoring
from baton.model import builders as build
from baton.model.families import mixtral
from baton.model.spec import ModelSpec

ARCHITECTURES = ("MiniMaxM2ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(config, may_rotate_partly=True)
    queries, keys = (attention.head_dim * n for n in (attention.num_heads, attention.num_kv_heads))
    attention = replace(attention, row_norms=build.query_key_norms(config, queries, keys))
    experts = build.experts(config, config.intermediate_size, scoring=Scoring.sigmoid)
    experts = replace(experts, choice_bias="mlp.e_score_correction_bias")
    layer = build.layer(config, attention, experts)
    return replace(build.model(config, [layer] * config.num_hidden_layers), names=mixtral.NAMES)
