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

# The options of the tiny families that GGUF has no keys for.
_PLAIN = {
    "qwen2": {"use_sliding_window": False, "sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True, "moe_intermediate_size": 32},
    "gemma3_text": {"query_pre_attn_scalar": 16, "head_dim": 16},
    "qwen3": {"head_dim": 32},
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
    shape = {"intermediate_size": 96} | _PLAIN.get(family, {}) | shape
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
        is_matrix = tensor.ndim > 1 and not re.search(r"\.(gate|router\.layer)\.weight", name)
        rows = torch.arange(len(tensor))
        if architecture in ("llama", "granite", "granitemoe") and re.search(r"[qk]_proj", name):
            head_dim = config.hidden_size // config.num_attention_heads
            rows = rows.view(-1, 2, head_dim // 2).mT.flatten()
        shift = float(architecture == "gemma3" and "norm" in name)
        own = own if is_matrix else Type.F32
        data = _quantize((tensor[rows] + shift).numpy(), own, random)
        tensor[rows] = torch.from_numpy(gguf.dequantize(data, own)) - shift
        if expert := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            stacks.setdefault((expert[1] + expert[3], own), {})[int(expert[2])] = data
        elif "input_linear" in name:
            for half, part in zip(("gate", "up"), np.split(data, 2, axis=1), strict=True):
                layer = name.split(".")[2]
                writer.add_tensor(f"blk.{layer}.ffn_{half}_exps.weight", part.copy(), raw_dtype=own)
        else:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=own)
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
    for key, name in _KEYS.items():
        if value := getattr(config, name, None):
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
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern([k == "sliding_attention" for k in config.layer_types])
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])


def _quantize(array, kind, random):
    if kind not in _RANDOM_BLOCKS:
        return gguf.quantize(array, kind)
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(array.size // size, num_bytes), dtype=np.uint8)
    for offset, scale in _RANDOM_BLOCKS[kind].items():
        scales = scale * random.uniform(0.5, 0.7, (len(blocks), 1))
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*array.shape[:-1], -1)
