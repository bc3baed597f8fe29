"""vLLM's names and spellings of settings, translated into Baton's."""

import json
import logging
import re
from decimal import Decimal

log = logging.getLogger(__name__)

SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size"}
SHORT_FLAGS |= {"-q": "--quantization", "-sc": "--speculative-config"}
SHORT_FLAGS |= {"-dp": "--data-parallel-size", "-ep": "--enable-expert-parallel"}

_ALWAYS_ON = (
    *("enable_prefix_caching", "enable_chunked_prefill", "enable_auto_tool_choice", "enable_lora"),
    *("async_scheduling", "enable_reasoning", "enable_prompt_tokens_details"),
    *("enable_request_id_headers", "language_model_only", "disable_uvicorn_access_log"),
    *("disable_log_requests", "disable_log_stats"),
)
SWITCHES = (*_ALWAYS_ON, *(f"no_{name}" for name in _ALWAYS_ON), "trust_remote_code")

# Baton does what these values ask for, and has no setting for it.
_FIXED = {
    "tokenizer_mode": ("auto", "hf"),
    "load_format": ("auto", "safetensors", "gguf"),
    "scheduling_policy": ("priority", "fcfs"),  # Among equal priorities, the older goes first.
}
_RENAMED = {"kv_cache_memory_bytes": "kv_cache_memory"}
WITH_VALUE = (*_FIXED, *_RENAMED, "speculative_config", "max_lora_rank")

_DTYPES = {"half": "float16", "float": "float32"}
_ALIASES = {
    "dtype": _DTYPES,
    "kv_cache_dtype": _DTYPES,
    "distributed_executor_backend": {"uni": "mp"},
    "tool_call_parser": {
        "qwen3_xml": "qwen3_coder",
        "llama4_json": "llama3_json",
        "granite4": "hermes",
        "minimax": "hermes",
        "nemotron_json": "nemotron",
    },
    "reasoning_parser": dict.fromkeys(
        ("deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "minimax_m2"),
        "qwen3",
    )
    | {"nemotron_v3": "qwen3", "gpt_oss": "openai_gptoss"},
}
_COUNTS = ("max_model_len", "max_num_batched_tokens")
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_SPECULATIVE = {"model": "speculative_model", "num_speculative_tokens": "speculative_tokens"}
_LOOKUP_LENGTHS = ("prompt_lookup_max", "prompt_lookup_min")


def translate(name: str, value: str) -> dict[str, str | None]:
    """The settings that this one amounts to, with None for a setting's default.

    Raises ValueError if Baton cannot do what it asks.
    """
    word = value.strip().lower()
    if name in SWITCHES:
        _check_switch(name, word)
    elif name in _FIXED:
        if word not in _FIXED[name]:
            raise ValueError(f"should be {' or '.join(_FIXED[name])}")
    elif name == "speculative_config":
        return _read_speculative(value)
    elif name in _COUNTS and (
        found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM])", value.strip())
    ):
        return {name: str(int(Decimal(found[1]) * _MULTIPLES[found[2]]))}
    elif name == "max_model_len" and word in ("auto", "-1"):
        return {name: None}
    elif name != "max_lora_rank":
        return {_RENAMED.get(name, name): _ALIASES.get(name, {}).get(word.replace("-", "_"), value)}
    return {}


def _check_switch(name: str, word: str) -> None:
    is_set = word in ("true", "yes", "on", "1")
    if not (is_set or word in ("false", "no", "off", "0")):
        raise ValueError("should be true or false")
    if name != "trust_remote_code":
        if is_set == name.startswith("no_"):
            raise ValueError("Baton always does this, and cannot turn it off")
    elif is_set:
        log.warning("--trust-remote-code has no effect: Baton never runs a checkpoint's code.")


def _read_speculative(text: str) -> dict[str, str | None]:
    try:
        config = {key.replace("-", "_"): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError) as error:
        raise ValueError(
            'should be like {"method": "ngram", "num_speculative_tokens": 4}'
        ) from error
    if config.get("model") in ("ngram", "[ngram]"):
        config |= {"method": "ngram", "model": None}
    method = re.sub(r".*_mtp$", "mtp", str(config.pop("method", None) or "auto"))
    if method not in ("auto", "ngram", "draft_model", "eagle3", "mtp"):
        raise ValueError(f"the method should be eagle3, mtp, ngram or draft_model, not {method}")
    if method != "auto" and (method in ("draft_model", "eagle3")) != bool(config.get("model")):
        raise ValueError("a model goes with the methods draft_model and eagle3, and no others")
    if unknown := sorted(config.keys() - {*_SPECULATIVE, *_LOOKUP_LENGTHS}):
        raise ValueError(f"Baton has no {', '.join(unknown)}")
    if config.keys() & _LOOKUP_LENGTHS:
        log.warning("prompt_lookup_min and prompt_lookup_max have no effect: Baton sets its own.")
    given = {
        own: str(config[key]) for key, own in _SPECULATIVE.items() if config.get(key) is not None
    }
    return {"speculative_method": method, "speculative_model": None, **given}
