"""How each architecture of GGUF differs from Llama's, in its options and its tensors' names."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.errors import SetupError
from baton.model.formats.gguf.file import GgufFile
from baton.model.formats.gguf.options import Config, Options, shortest

_GEMMA_27B_LAYERS = 62


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: dict[str, str] = field(default_factory=dict)  # config.json's name for each key
    # Gives the rest of the config. Options that a file omits get the published models' values.
    describe: Callable[[Options, Config], Config] = lambda options, config: {}
    names: dict[str, str] = field(default_factory=dict)  # tensor names beyond those in `tensors.py`
    pairs_neighbours: bool = False  # Rotation pairs elements 2i and 2i + 1, not the two halves.


def find_architecture(file: GgufFile) -> Architecture:
    if (kind := file.get("general.type", str, "model")) != "model":
        raise SetupError(f"It is a file of the type {kind!r:.80}, and not a model.")
    if (name := file.get("general.architecture", str)) not in ARCHITECTURES:
        raise SetupError(
            f"architecture {name!r:.80} is not supported in GGUF; Baton reads these: "
            f"{', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def _llama(options: Options, config: Config) -> Config:
    return {"model_type": "mixtral"} if "num_local_experts" in config else {}


def _gemma(options: Options, config: Config) -> Config:
    count, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    window = options.get("attention.sliding_window", int, 0)
    if isinstance(options.get(key, object, None), list):
        pattern = options.get_each(key, count)
    else:
        period = options.get(key, int, 6)
        pattern = [not period or (i + 1) % period for i in range(count)]
    local_theta = float(options.get_positive("rope.freq_base_swa", float, 1e4))
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in pattern],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
    }


def _gemma3(options: Options, config: Config) -> Config:
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    scalar = (
        config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    )
    return _gemma(options, config) | {"query_pre_attn_scalar": scalar}


def _gemma4(options: Options, config: Config) -> Config:
    own, count, tensors = _gemma(options, config), config["num_hidden_layers"], options.file.tensors
    head_dim = options.get_size("attention.key_length_swa")
    options.expect("attention.value_length_swa", head_dim)
    options.expect("rope.dimension_count_swa", head_dim)
    own["rope_parameters"]["full_attention"]["divisors"] = config.pop("rope_divisors", None)
    kv_heads = options.get_each("attention.head_count_kv", count)
    by_kind = dict(zip(own["layer_types"], kv_heads, strict=True))
    first_full = [*own["layer_types"], "full_attention"].index("full_attention")
    widths = options.get_each("feed_forward_length", count)
    return own | {
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": by_kind.get("sliding_attention", kv_heads[0]),
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": options.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": options.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": shortest(options.get("final_logit_softcapping", float, 0.0))
        or None,
        "enable_moe_block": "num_experts" in config,
    }


def _gpt_oss(options: Options, config: Config) -> Config:
    options.expect("expert_feed_forward_length", config["intermediate_size"])
    rope = config["rope_parameters"]
    if "truncate" in rope:
        rope["truncate"] = options.get("rope.scaling.yarn_truncate", bool, False)
    return {"sliding_window": options.get_positive("attention.sliding_window", int)}


def _lfm2(options: Options, config: Config) -> Config:
    kv_heads = options.get_each("attention.head_count_kv", config["num_hidden_layers"])
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": options.get_size("shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in options.file.tensors),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _qwen35(options: Options, config: Config) -> Config:
    count, period = (
        config["num_hidden_layers"],
        options.get_positive("full_attention_interval", int, 4),
    )
    usual = [int((i + 1) % period > 0) for i in range(count)]
    are_recurrent = options.get_each("attention.recurrent_layers", count, usual)
    options.get("rope.dimension_sections", list, None)  # Text has one position in all sections.
    fraction = options.get_size("rope.dimension_count") / config["head_dim"]
    num_heads = options.get_size("ssm.time_step_rank")
    return {
        "layer_types": ["linear_attention" if own else "full_attention" for own in are_recurrent],
        "rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": fraction},
        "linear_conv_kernel_dim": options.get_size("ssm.conv_kernel"),
        "linear_num_key_heads": options.get_size("ssm.group_count"),
        "linear_key_head_dim": options.get_size("ssm.state_size"),
        "linear_num_value_heads": num_heads,
        "linear_value_head_dim": options.get_size("ssm.inner_size") // num_heads,
    }


_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_OWN_WIDTH = {"expert_feed_forward_length": "moe_intermediate_size"}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GEMMA_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.norm.weight",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_LFM2_NAMES = {
    "token_embd_norm": "model.norm",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
}
_QWEN35_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.in_proj_qkv linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.in_proj_b linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_QWEN35_EXPERTS = _EXPERTS | _OWN_WIDTH | {"expert_count": "num_experts"}
_QWEN35_EXPERTS |= {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_GEMMA4_EXPERTS = _OWN_WIDTH | {"expert_count": "num_experts", "expert_used_count": "top_k_experts"}

ARCHITECTURES = {
    "llama": Architecture("llama", _EXPERTS, _llama, pairs_neighbours=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe", _EXPERTS | _OWN_WIDTH, lambda *_: {"norm_topk_prob": True}
    ),
    "qwen35": Architecture("qwen3_5_text", {}, _qwen35, _QWEN35_NAMES),
    "qwen35moe": Architecture("qwen3_5_moe_text", _QWEN35_EXPERTS, _qwen35, _QWEN35_NAMES),
    "granite": Architecture("granite", _MULTIPLIERS, pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", _EXPERTS | _MULTIPLIERS, pairs_neighbours=True),
    "gemma3": Architecture("gemma3_text", {}, _gemma3, _GEMMA_NAMES),
    "gemma4": Architecture("gemma4_text", _GEMMA4_EXPERTS, _gemma4, _GEMMA4_NAMES),
    "gpt-oss": Architecture(
        "gpt_oss", _EXPERTS, _gpt_oss, {"attn_sinks.weight": "self_attn.sinks"}
    ),
    "lfm2": Architecture("lfm2", {}, _lfm2, _LFM2_NAMES),
}
