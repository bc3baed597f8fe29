"""Phi-3 and Phi-4: Llama whose checkpoints stack the projections that share an input."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Phi3ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(config, window=config.sliding_window, may_rotate_partly=True)
    attention = replace(attention, qkv=build.stack(attention.qkv, "self_attn.qkv_proj"))
    mlp = build.mlp(config)
    mlp = replace(mlp, gate_up=build.stack(mlp.gate_up, "mlp.gate_up_proj"))
    return build.model(config, [build.layer(config, attention, mlp)] * config.num_hidden_layers)
