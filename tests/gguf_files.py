"""Converts checkpoints to GGUF as llama.cpp does, with the `gguf` package's writer and names."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.tiny import write_checkpoint

ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
ARCHITECTURES |= {"gemma4_text": "gemma4", "gpt_oss": "gpt-oss"}

FAMILIES = ["llama", "llama-biased-tied", "llama3", "mixtral", "qwen2", "qwen3", "qwen3-yarn"]
FAMILIES += ["qwen3_moe", "granite", "granitemoe", "gemma3_text", "gpt_oss", "lfm2"]
FAMILIES += ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gemma4-small"]

# The options of the tiny families that GGUF has no keys for.
CONVERTIBLE = {
    "qwen2": {"use_sliding_window": False, "sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 32},
    "gemma3_text": {"query_pre_attn_scalar": 16, "head_dim": 16},
    "qwen3": {"head_dim": 32},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {"block_auto_adjust_ff_dim": False, "conv_bias": False},
    "qwen3_5_moe_text": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "gemma4_text": {"moe_intermediate_size": 32},
    "gemma4-small": {"hidden_size_per_layer_input": 32},
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "value_length": "head_dim",
    "layer_norm_rms_eps": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "vocab_size": "vocab_size",
}
_KEYS |= {
    "ssm_conv_kernel": "linear_conv_kernel_dim",
    "ssm_state_size": "linear_key_head_dim",
    "ssm_group_count": "linear_num_key_heads",
    "ssm_time_step_rank": "linear_num_value_heads",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv_l_cache": "conv_L_cache",
    "shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ALIASES = {"rms_norm_eps": "norm_eps", "num_local_experts": "num_experts"}
_ALIASES |= {"num_experts_per_tok": "top_k_experts"}
_SPECIAL_NAMES = {
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
    ".experts.gate_up_proj": "ffn_gate_up_exps.weight",
    ".experts.down_proj": "ffn_down_exps.weight",
}
_IN_FLOAT32 = r"(gate|router(\.\w+)?|conv|conv1d)\.weight|_bias"
_WITH_OFFSET = ("gemma3", "qwen35", "qwen35moe")
# `gguf` cannot write these, so their blocks are random. Each entry is a float16 and its offset.
_RANDOM_BLOCKS = {
    Type.Q4_K: {0: 8e-4, 2: 6e-3},
    Type.Q5_K: {0: 4e-4, 2: 6e-3},
    Type.Q6_K: {208: 8e-5},
    Type.Q3_K: {108: 2e-3},
}


def write_gguf(folder, family="llama", kind=Type.Q8_0, change=None, **shape):
    """Returns the file, and a checkpoint with its dequantized weights.

    `kind` is a type, or a function from a tensor's name to one. `change` may edit the writer.
    """
    shape = {"intermediate_size": 96} | CONVERTIBLE.get(family, {}) | shape
    twin = write_checkpoint(folder / "twin", family, torch.float32, **shape)
    path = folder / "model.gguf"
    save_file(convert(twin, path, kind, change), twin / "model.safetensors", {"format": "pt"})
    return path, twin


def convert(source, path, kind, change=None, **writer_options):
    """Returns the tensors as they are after quantizing, under their original names."""
    config = AutoConfig.from_pretrained(source)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_options(writer, config)
    add_tokenizer(writer, source)
    (number,) = (n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors, stacks, random = load_file(source / "model.safetensors"), {}, np.random.default_rng(0)
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        own = kind(name) if callable(kind) else kind
        is_matrix = tensor.ndim > 1 and not re.search(_IN_FLOAT32, name)
        own = own if is_matrix else Type.F32
        for saved, view in _find_views(name, tensor):
            index = _find_order(config, architecture, name, view)
            shift = float(
                architecture in _WITH_OFFSET and bool(re.search(r"(?<!attn\.)norm", name))
            )
            values = -view[index].exp() if name.endswith("A_log") else view[index] + shift
            data = _quantize(values.contiguous().numpy(), own, random)
            if own != Type.F32:
                view[index] = torch.from_numpy(gguf.dequantize(data, own))
            if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", saved):
                stacks.setdefault((expert[1] + expert[3], own), {})[int(expert[2])] = data
            else:
                found = names.get_name(saved, (".weight", ".bias"))
                writer.add_tensor(found or saved, data, raw_dtype=own)
    for (name, own), experts in stacks.items():
        name = re.sub(r"block_sparse_moe\.experts", "feed_forward.experts", name)
        name = name.removeprefix("model.") if "feed_forward" in name else name
        stack = np.stack([experts[index] for index in sorted(experts)])
        writer.add_tensor(names.get_name(name, (".weight",)), stack, raw_dtype=own)
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def _find_views(name, tensor):
    """The tensors that the conversion makes of one, under names that `gguf` knows."""
    block = re.sub(r"\D*(\d+).*", r"blk.\1.", name, count=1)
    if "input_linear" in name:
        return zip(
            (f"{block}ffn_{x}_exps.weight" for x in ("gate", "up")), tensor.chunk(2, 1), strict=True
        )
    if match := re.search(r"mlp\.experts\.(gate_up|down)_proj(_bias)?$", name):  # gpt-oss
        tensor, ending = (tensor, "bias") if match[2] else (tensor.mT, "weight")
        halves = (
            {"gate": tensor[:, 0::2], "up": tensor[:, 1::2]}
            if "up" in match[1]
            else {"down": tensor}
        )
        return [(f"{block}ffn_{x}_exps.{ending}", half) for x, half in halves.items()]
    for ending, saved in _SPECIAL_NAMES.items():
        if name.endswith(ending):
            return [(block + saved, tensor)]
    name = name.replace("model.language_model.", "model.")
    return [(name, tensor[:, 0] if re.search(r"conv(1d)?\.weight", name) else tensor)]


def _find_order(config, architecture, name, tensor):
    rows = torch.arange(len(tensor))
    if architecture in ("llama", "granite", "granitemoe") and re.search(r"[qk]_proj", name):
        head_dim = config.hidden_size // config.num_attention_heads
        return rows.view(-1, 2, head_dim // 2).mT.flatten()
    if "linear_attn" not in name or "norm" in name:
        return rows
    size = config.linear_value_head_dim if re.search("qkv|_z|conv|out_proj", name) else 1
    places = torch.arange(config.linear_num_value_heads * size)
    tiled = places.view(config.linear_num_key_heads, -1, size).transpose(0, 1).flatten()
    if "out_proj" in name:
        return slice(None), tiled
    return torch.cat([rows[: -len(tiled)], rows[-len(tiled) :][tiled]])


def add_tokenizer(writer, source):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    if (source / "tokenizer.json").exists():
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_token_types([3 if id in special else 1 for id in range(len(tokens))])
    else:
        _, scores, kinds = zip(*gguf.SentencePieceVocab(source).all_tokens(), strict=True)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(scores)
        writer.add_token_types(kinds)
    writer.add_token_list(tokens)
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("") == [tokenizer.bos_token_id])
    writer.add_chat_template(tokenizer.chat_template or "")


def _add_options(writer, config):
    is_gemma4 = config.model_type == "gemma4_text"
    layers = (
        [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
        if is_gemma4
        else [config]
    )
    for key, name in _KEYS.items():
        if value := getattr(layers[-1], name, None) or getattr(
            layers[-1], _ALIASES.get(name, ""), None
        ):
            getattr(writer, f"add_{key}")(value)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
        plain = rope["rope_theta"] ** (-torch.arange(len(scaled)) / len(scaled))
        writer.add_tensor("rope_freqs.weight", (plain / scaled).numpy())
    if config.model_type.startswith("gemma"):
        writer.add_sliding_window_pattern([k == "sliding_attention" for k in config.layer_types])
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if config.model_type.startswith(("gemma", "gpt_oss")):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type == "lfm2":
        writer.add_head_count_kv(
            [config.num_key_value_heads * (k != "conv") for k in config.layer_types]
        )
    if config.model_type.startswith("qwen3_5"):
        writer.add_full_attention_interval(2)
        writer.add_rope_dimension_count(config.head_dim // 4)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    if is_gemma4:
        writer.add_key_length_swa(layers[0].head_dim)
        writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
        are_wide = [
            config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes
        ]
        writer.add_feed_forward_length(
            [config.intermediate_size << is_wide for is_wide in are_wide]
        )
        count = layers[-1].head_dim // 8
        writer.add_tensor("rope_freqs.weight", np.float32([1] * count + [1e30] * 3 * count))


def _quantize(array, kind, random):
    if kind not in _RANDOM_BLOCKS:
        return gguf.quantize(array, kind)
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(array.size // size, num_bytes), dtype=np.uint8)
    for offset, scale in _RANDOM_BLOCKS[kind].items():
        scales = scale * random.uniform(0.5, 0.7, (len(blocks), 1))
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*array.shape[:-1], -1)
