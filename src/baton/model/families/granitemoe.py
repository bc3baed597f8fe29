"""Granite's mixtures of experts."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.families import granite
from baton.model.spec import ModelSpec, TensorNames

ARCHITECTURES = ("GraniteMoeForCausalLM",)

NAMES = TensorNames(
    renames=(
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.router(\.layer)?\.", ".gate."),
        (r"\.input_linear\.weight$", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight$", ".experts.down_proj"),
    )
)


def describe(config: build.Config) -> ModelSpec:
    experts = build.experts(config, config.intermediate_size)
    return replace(granite.describe_with(config, experts), names=NAMES)
