"""Nemotron-H and Nemotron 3: each layer is just one of Mamba 2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from baton.model import builders as build
from baton.model.builders import recurrent
from baton.model.part_specs import BlockSpec, MlpSpec, PartSpec
from baton.model.spec import LayerSpec, ModelSpec, TensorNames
from baton.model.tensor_specs import Split

ARCHITECTURES = ("NemotronHForCausalLM",)

_ACT = "mlp_hidden_act"
_attention = partial(build.attention, has_rope=False)
_RENAMES = (
    (r"^backbone\.", "model."),
    (r"^model\.embeddings?\.", "model.embed_tokens."),
    (r"^model\.norm_f\.", "model.norm."),
    (r"\.mixer\.(?=[qkvo]_proj)", ".self_attn."),
    (r"\.mixer\.(?=up_proj|down_proj|gate|experts|shared_experts|fc\d)", ".mlp."),
    (r"\.mixer\.", ".mamba."),
)


def describe(config: build.Config) -> ModelSpec:
    config.rms_norm_eps = config.layer_norm_epsilon
    kinds: dict[str, Callable[[build.Config], PartSpec]] = {"mlp": _mlp, "moe": _experts}
    kinds |= {"linear_attention": recurrent.mamba2, "full_attention": _attention}
    parts = (kinds[kind](config) for kind in build.layer_types(config, *kinds))
    layers = (LayerSpec((BlockSpec(build.norm(config, "norm"), part),)) for part in parts)
    return replace(build.model(config, layers), names=TensorNames(_RENAMES, (r"^mtp\.",)))


def _mlp(config: build.Config, name: str = "mlp", width: int | None = None) -> MlpSpec:
    return build.mlp(config, bias=config.mlp_bias, name=name, width=width, activation_option=_ACT)


def _experts(config: build.Config) -> PartSpec:
    shared = _mlp(config, "mlp.shared_experts", config.moe_shared_expert_intermediate_size)
    experts = replace(build.sigmoid_experts(config, _ACT), shared=shared)
    if not (narrow := config.moe_latent_size):
        return experts
    linear = partial(build.linear, has_bias=config.mlp_bias, split=Split.NOTHING)
    narrowing = linear({"mlp.fc1_latent_proj": narrow}, config.hidden_size)
    widening = linear({"mlp.fc2_latent_proj": config.hidden_size}, narrow)
    return replace(experts, narrowing=narrowing, widening=widening)
