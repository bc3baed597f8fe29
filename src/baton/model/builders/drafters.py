"""Builds the specs of trained drafters. Their tensors get the names of one more layer."""

import re
from dataclasses import replace
from typing import Any

from transformers import AutoConfig

from baton.errors import SetupError, Unsupported
from baton.model import builders as build
from baton.model.part_specs import BlockSpec
from baton.model.spec import DrafterSpec, LayerSpec, ModelSpec, TensorNames, layer_prefix
from baton.model.tensor_specs import NormSpec, Split

DEEPSEEK_MTP = "enorm", "hnorm", "eh_proj", "shared_head.norm"
QWEN_MTP = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"


def mtp(spec: ModelSpec, layer: LayerSpec, prefix: str, names: tuple[str, ...]) -> DrafterSpec:
    """`prefix` matches what its tensors' names begin with. `names` is one of the tuples above."""
    embedding_norm, hidden_norm, fusion, final_norm = names
    hidden = spec.hidden_size
    return DrafterSpec(
        method="mtp",
        # Some checkpoints repeat the model's embedding and head there.
        names=_as_last_layer(spec, prefix, r"\.(embed_tokens|shared_head\.head)\."),
        layer=layer,
        embedding_norm=replace(spec.final_norm, name=embedding_norm),
        hidden_norm=replace(spec.final_norm, name=hidden_norm),
        final_norm=replace(spec.final_norm, name=final_norm),
        fusion=build.linear({fusion: hidden}, 2 * hidden, False, Split.NOTHING),
        feeds_normed=True,
    )


def is_eagle3(raw: dict[str, Any]) -> bool:
    """Judged by config.json. The first EAGLE-3 checkpoints name no architecture of their own."""
    kind = raw.get("speculators_model_type")
    is_named = "eagle3" in str(raw.get("architectures")).lower()
    return kind == "eagle3" if kind else is_named or "draft_vocab_size" in raw


def eagle3(raw: dict[str, Any], target: ModelSpec) -> DrafterSpec:
    """`raw` is a config.json in the original layout, or in that of the speculators library."""
    config = AutoConfig.for_model(
        **{"model_type": "llama"} | raw.get("transformer_layer_config", raw)
    )
    if target.streams:
        raise Unsupported("an EAGLE-3 drafter for a model with several residual streams")
    if config.model_type not in ("llama", "qwen3"):
        raise Unsupported(f"an EAGLE-3 layer of type {config.model_type}")
    if config.num_hidden_layers != 1:
        raise Unsupported(f"an EAGLE-3 drafter of {config.num_hidden_layers} layers")
    hidden, taps = config.hidden_size, _find_taps(raw, len(target.layers))
    for name, theirs, ours in (
        ("vocabulary size", config.vocab_size, target.vocab_size),
        ("hidden size", raw.get("target_hidden_size") or hidden, target.hidden_size),
    ):
        if theirs != ours:
            raise SetupError(f"it drafts for a model whose {name} is {theirs:,}, not {ours:,}.")
    attention = build.attention(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        window=build.windows(config)[0] if getattr(config, "layer_types", None) else None,
        head_norms=config.model_type == "qwen3",
    )
    mixer = replace(attention, qkv=replace(attention.qkv, num_inputs=2 * hidden))
    mlp = build.mlp(config, bias=getattr(config, "mlp_bias", False))
    options, width = raw | (raw.get("eagle_config") or {}), target.hidden_size
    tap_norms: list[tuple[NormSpec, ...]] = []
    if options.get("norm_before_fc"):
        tap_norms.append((build.norm(config, "input_norm", len(taps) * width),))
    if options.get("fc_norm"):
        tap_norms.append(tuple(build.norm(config, f"fc_norm.{i}", width) for i in range(len(taps))))
    return DrafterSpec(
        method="eagle3",
        names=_as_last_layer(target, r"(model\.)?(midlayer\.|layers\.0\.)?", r"\.(t2d$|verifier_)"),
        layer=LayerSpec(
            (BlockSpec(None, mixer), BlockSpec(build.norm(config, "post_attention_layernorm"), mlp))
        ),
        embedding_norm=build.norm(config, "input_layernorm"),
        hidden_norm=build.norm(config, "hidden_norm"),
        final_norm=build.norm(config, "norm"),
        taps=taps,
        tap_norms=tuple(tap_norms),
        merge=build.linear({"fc": hidden}, len(taps) * width, False, Split.NOTHING),
        starts_normed=bool(options.get("norm_before_residual")),
        feeds_normed=bool(options.get("norm_output")),
        head_size=raw.get("draft_vocab_size") or config.vocab_size,
    )


def _find_taps(raw: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    nested = raw.get("eagle_config") or {}
    if nested.get("use_aux_hidden_state") is False:
        raise Unsupported("an EAGLE-3 drafter without use_aux_hidden_state")
    key = "eagle_aux_hidden_state_layer_ids"
    taps = raw.get(key) or nested.get(key) or [2, num_layers // 2, num_layers - 3]
    if not raw.get(key) and taps[0] == 1:  # These ids name the layers whose outputs are read.
        taps = [tap + 1 for tap in taps]
    if not all(isinstance(tap, int) and 0 <= tap <= num_layers for tap in taps):
        raise SetupError(f"it reads the layers {taps}, and the model has {num_layers}.")
    return tuple(taps)


def _as_last_layer(spec: ModelSpec, prefix: str, unused: str) -> TensorNames:
    own = layer_prefix(len(spec.layers))
    return TensorNames(((f"^{prefix}", own),), (f"^(?!{re.escape(own)})", unused))
