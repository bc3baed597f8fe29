"""Tiny random checkpoints and their tokenizers, made without the network."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SPECIAL_TOKENS = ["<s>", "</s>", "<turn>"]
BOS, EOS = 0, 1
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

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
}


def write_checkpoint(
    folder, family="llama", dtype=torch.bfloat16, seed=0, max_shard_size="1GB", **overrides
):
    model_type, options = FAMILIES[family]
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
    }
    config = transformers.AutoConfig.for_model(model_type, **(shape | options | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # Large weights, so that a wrong position, bias or norm changes the output.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2, generator=generator)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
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
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**defaults | options))
    adapted.save_pretrained(folder)
    return adapted.eval()
