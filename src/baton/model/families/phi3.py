"""Phi-3 and Phi-4: Llama whose checkpoints stack the projections that share an input."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import LinearSpec, ModelSpec, Projection

ARCHITECTURES = ("Phi3ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(config, window=config.sliding_window, may_rotate_partly=True)
    attention = replace(attention, qkv=_stack(attention.qkv, "self_attn.qkv_proj"))
    mlp = build.mlp(config)
    mlp = replace(mlp, gate_up=_stack(mlp.gate_up, "mlp.gate_up_proj"))
    return build.model(config, [build.layer(config, attention, mlp)] * config.num_hidden_layers)


def _stack(linear: LinearSpec, name: str) -> LinearSpec:
    sections = tuple(size for projection in linear.projections for size in projection.sections)
    return replace(linear, projections=(Projection(name, sections),))
