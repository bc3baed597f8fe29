"""Tiny random checkpoints and their tokenizers, made without the network."""

import json
import re
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.vocabulary import BOS, EOS, SPECIAL_TOKENS, VOCAB_SIZE

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.5,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {
    "head_dim": 24,
    "query_pre_attn_scalar": 40,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    },
}
MINISTRAL_3 = {
    "head_dim": 16,
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 0.5},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION |= {"image_size": 28, "patch_size": 14}

SIGMOID_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SIGMOID_EXPERTS |= {"moe_intermediate_size": 24, "routed_scaling_factor": 1.5}
LATENT = SIGMOID_EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 40}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20}
INDEXER = {"index_topk": 14, "index_n_heads": 20, "index_head_dim": 16}
COMPRESSED = INDEXER | {"index_topk": 5, "head_dim": 24, "partial_rotary_factor": 1 / 3}
COMPRESSED |= {"q_lora_rank": 40, "o_groups": 2, "o_lora_rank": 12, "sliding_window": 11}
COMPRESSED |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 2.0}
COMPRESSED |= {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}
COMPRESSED |= {"compress_rates": dict(zip(COMPRESSED["layer_types"], (4, 8), strict=True))}
COMPRESSED |= {"mlp_layer_types": ["hash_moe", "moe"], "hc_sinkhorn_iters": 3}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
SHARED_EXPERT = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 40}
GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 11, "pad_token_id": 2}
GEMMA_4 |= {"tie_word_embeddings": False, "vocab_size_per_layer_input": VOCAB_SIZE}
VISIONS = {
    "gemma3": VISION,
    "mistral3": VISION | {"model_type": "pixtral"},
    "gemma4": None,
    "kimi_k25": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    | {"num_attention_heads": 2},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}

# Each row is a model type and the options that set it apart. Every test of families takes each row.
FAMILIES = {
    "llama": ("llama", {}),
    "llama-biased-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    "granite": ("granite", MULTIPLIERS | {"mlp_bias": True}),
    "ministral": (
        "ministral",
        {"head_dim": 16, "sliding_window": 9, "layer_types": GEMMA["layer_types"]},
    ),
    "ministral3": ("ministral3", MINISTRAL_3),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 18}),
    # With a tied head, these random models would only repeat their last token.
    "gemma2": (
        "gemma2",
        {name: value for name, value in GEMMA.items() if name != "rope_parameters"}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0}
        | {"tie_word_embeddings": False},
    ),
    "gemma3_text": ("gemma3_text", GEMMA | {"tie_word_embeddings": False}),
    "gemma3": ("gemma3", {"text_model": "gemma3_text", "mm_tokens_per_image": 4}),
    "mistral3": ("mistral3", {"text_model": "ministral3", "tie_word_embeddings": False}),
    "granitemoe": ("granitemoe", MULTIPLIERS | EXPERTS | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 24, "mlp_only_layers": [0]}),
    "minimax_m2": ("minimax_m2", EXPERTS | {"head_dim": 16, "partial_rotary_factor": 0.5}),
    "gpt_oss": (
        "gpt_oss",
        EXPERTS
        | {
            "head_dim": 16,
            "sliding_window": 12,
            "swiglu_limit": 2.0,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"moe_intermediate_size": 24, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
        | {"attention_bias": True, "use_qk_norm": True},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"first_k_dense_replace": 1}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "kimi_k25": ("kimi_k25", {"text_model": "deepseek_v3", "tie_word_embeddings": False}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": None, "attention_bias": True}),
    "deepseek_v32": ("deepseek_v32", LATENT | INDEXER | {"first_k_dense_replace": 1}),
    "glm_moe_dsa": ("glm_moe_dsa", LATENT | INDEXER | {"first_k_dense_replace": 1}),
    "glm_moe_dsa-shared": (
        "glm_moe_dsa",
        LATENT | INDEXER | {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2},
    ),
    "deepseek_v4": ("deepseek_v4", COMPRESSED),
    "deepseek_v4-yarn": (
        "deepseek_v4",
        COMPRESSED
        | {"layer_types": ["sliding_attention", "compressed_sparse_attention"], "hc_mult": 3}
        | {"rope_parameters": YARN},
    ),
    "qwen3_next": ("qwen3_next", DELTA | SHARED_EXPERT | {"mlp_only_layers": [0]}),
    "qwen3_5_text": ("qwen3_5_text", DELTA),
    "qwen3_5": ("qwen3_5", {"text_model": "qwen3_5_text"}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", DELTA | SHARED_EXPERT | {"linear_num_key_heads": 1}),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_model": "qwen3_5_moe_text"}),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8, "conv_bias": True},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        MULTIPLIERS
        | EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 40}
        | {"mamba_n_heads": 8, "mamba_d_state": 8, "position_embedding_type": "rope"},
    ),
    "nemotron_h": (
        "nemotron_h",
        SIGMOID_EXPERTS
        | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"]}
        | {"num_hidden_layers": 4, "head_dim": 16, "moe_shared_expert_intermediate_size": 40}
        | {"mamba_num_heads": 4, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 8}
        | {"moe_latent_size": 32, "time_step_limit": [0.3, 0.9]},
    ),
    "gemma4_text": (
        "gemma4_text",
        GEMMA_4
        | {"layer_types": GEMMA["layer_types"], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 24},
    ),
    "gemma4-small": (
        "gemma4_text",
        GEMMA_4
        | {"layer_types": GEMMA["layer_types"] * 2, "num_hidden_layers": 4}
        | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "final_logit_softcapping": 6.0},
    ),
    "gemma4": ("gemma4", {"text_model": "gemma4-small", "tie_word_embeddings": False}),
}
# One row of each model type, for the tests that vary the options themselves.
MODEL_TYPES = [name for name, (model_type, _) in FAMILIES.items() if name == model_type]


def make_config(family, **overrides):
    model_type, options = deepcopy(FAMILIES[family])
    if text_model := options.pop("text_model", None):
        text = make_config(text_model, **overrides).to_dict()
        vision = VISIONS.get(model_type, QWEN_VISION)
        return transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=vision, **options
        )
    shape = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    return transformers.AutoConfig.for_model(model_type, **(shape | options | deepcopy(overrides)))


def auto_model(config):
    """transformers' class for a model with this config."""
    is_multimodal = hasattr(config, "text_config")
    return (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )


def load_oracle(folder):
    model = auto_model(transformers.AutoConfig.from_pretrained(folder))
    return model.from_pretrained(folder, dtype=torch.float32)


def random_model(config, seed=0):
    return randomize(auto_model(config).from_config(config), seed).eval()


@torch.no_grad()
def randomize(model, seed):
    generator = torch.Generator().manual_seed(seed)
    buffers = [pair for pair in model.named_buffers() if re.search("_bias$|_scalar$", pair[0])]
    # Large weights, so that a wrong position, bias or norm changes the output.
    for name, tensor in [*model.named_parameters(), *buffers]:
        tensor.normal_(1.0 if re.search("norm|scal", name) else 0.0, 0.2, generator=generator)
        if name.endswith("A_log"):
            tensor.sub_(3)  # The state must last for many tokens.
    for router in (module for module in model.modules() if hasattr(module, "tid2eid")):
        odds = torch.ones(len(router.tid2eid), router.num_experts)
        router.tid2eid.copy_(odds.multinomial(router.top_k, generator=generator))
    return model


def write_checkpoint(
    folder,
    family="llama",
    dtype=torch.bfloat16,
    seed=0,
    max_shard_size="1GB",
    as_published=True,  # Otherwise the tensors have the names and shapes of transformers' modules.
    **overrides,
):
    model = random_model(make_config(family, **overrides), seed).to(dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=as_published)
    build_tokenizer().save_pretrained(folder)
    return folder


def build_tokenizer():
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        chat_template=CHAT_TEMPLATE,
    )


def write_sentencepiece_checkpoint(folder, family="llama"):
    """A checkpoint like Llama 2's, whose only vocabulary file is tokenizer.model."""
    import sentencepiece

    vocab_size = 290
    write_checkpoint(folder, family, vocab_size=vocab_size, bos_token_id=1, eos_token_id=2)
    (folder / "tokenizer.json").unlink()
    with open(folder / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the baton is passed on", "the baton"] * 20),
            model_writer=file,
            model_type="bpe",
            vocab_size=vocab_size,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    options = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options | specials))
    return folder


def write_adapter(folder, model, seed=0, **options):
    """A random LoRA adapter, saved by peft. Returns the adapted model, in float32."""
    import peft

    torch.manual_seed(seed)
    base = load_oracle(model)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**defaults | options))
    adapted.save_pretrained(folder)
    return adapted.eval()
