"""GLM-4.5 and its successors: dense first layers, then routed experts beside a shared one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from baton.model import builders as build
from baton.model.builders import drafters
from baton.model.part_specs import ExpertsSpec, MixerSpec
from baton.model.spec import ModelSpec, TensorNames

ARCHITECTURES = ("Glm4MoeForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(
        config,
        qkv_bias=config.attention_bias,
        head_norms=config.use_qk_norm,
        may_rotate_partly=True,
    )
    count, num_dense = config.num_hidden_layers, config.first_k_dense_replace
    return describe_with(config, [attention] * count, [i < num_dense for i in range(count)])


def are_dense(config: build.Config) -> list[bool]:
    return [kind != "sparse" for kind in config.mlp_layer_types]


def describe_with(
    config: build.Config, mixers: Sequence[MixerSpec], dense: list[bool]
) -> ModelSpec:
    ffns = [build.mlp(config) if is_dense else _experts(config) for is_dense in dense]
    spec = build.model(config, map(partial(build.layer, config), mixers, ffns))
    # The layers after the last are for multi-token prediction. Only the first of them drafts.
    count = len(ffns)
    indices = range(count, count + (getattr(config, "num_nextn_predict_layers", None) or 0))
    prefixes = [rf"model\.layers\.{index}\." for index in indices]
    last = build.layer(config, mixers[0], ffns[-1])
    mtp = drafters.mtp(spec, last, prefixes[0], drafters.DEEPSEEK_MTP) if indices else None
    return replace(spec, names=TensorNames(unused=tuple(f"^{p}" for p in prefixes)), mtp=mtp)


def _experts(config: build.Config) -> ExpertsSpec:
    width = config.moe_intermediate_size * config.n_shared_experts
    shared = build.mlp(config, name="mlp.shared_experts", width=width) if width else None
    return replace(build.sigmoid_experts(config), shared=shared)
