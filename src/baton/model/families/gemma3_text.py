"""Gemma 3: Gemma 2 with norms on queries and keys, and other rotary positions in its windows."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.families import gemma2
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Gemma3ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    norms = build.query_key_norms(config, config.head_dim, config.head_dim, gemma2.NORM_OFFSET)
    kinds = zip(config.layer_types, build.windows(config), strict=True)
    mixers = (gemma2.attention(config, w, config.rope_parameters[kind]) for kind, w in kinds)
    return gemma2.model(config, (replace(mixer, head_norms=norms) for mixer in mixers))
