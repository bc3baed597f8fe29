"""A decoder's shape, read from config.json. What Baton does not implement is refused by name."""

from dataclasses import dataclass
from typing import Any, NoReturn

from transformers import AutoConfig

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_REFUSED_OPTIONS = {
    "num_experts": "mixture of experts",
    "num_local_experts": "mixture of experts",
    "n_routed_experts": "mixture of experts",
    "kv_lora_rank": "latent attention",
    "quantization_config": "quantized weights",
    "dual_chunk_attention_config": "dual chunk attention",
    "attn_logit_softcapping": "soft-capped attention",
    "final_logit_softcapping": "soft-capped logits",
    "rope_interleaved": "interleaved rotary positions",
}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    max_positions: int
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    norm_eps: float = 1e-5
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def positions(self) -> str:
        """The position settings, as peers compare them."""
        windows = set(self.windows)
        window = windows.pop() if len(windows) == 1 else self.windows
        return f"theta {self.rope_theta}, scaling {self.rope_scaling}, window {window}"

    def projections(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each matrix in the layers, by its name in a checkpoint."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        return {
            f"model.layers.{index}.{name}": shape
            for index in range(self.num_layers)
            for name, shape in shapes.items()
        }


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    raw = checkpoint.read_json("config.json")
    try:
        _check_architecture(raw)
        # transformers knows each family's defaults and the older spellings of its options.
        return _convert(AutoConfig.for_model(**raw).to_dict())
    except SetupError as error:
        raise SetupError(f"Cannot serve {checkpoint.name}: {error}") from None
    except Exception as error:  # Its validators raise errors of their own kinds.
        cause = " ".join(str(error).split())
        raise SetupError(f"The config.json of {checkpoint.name} is invalid: {cause}") from error


def _check_architecture(raw: dict[str, Any]) -> None:
    expected = _ARCHITECTURES.get(raw.get("model_type", ""))
    named = (raw.get("architectures") or [expected or raw.get("model_type")])[0]
    features = {name: feature for name, feature in _REFUSED_OPTIONS.items() if raw.get(name)}
    if expected is None or named != expected:
        kinds = f" ({', '.join(sorted(set(features.values())))})" if features else ""
        raise SetupError(
            f"architecture {named}{kinds} is not supported; Baton runs "
            f"{', '.join(_ARCHITECTURES.values())}."
        )
    for name, feature in features.items():
        _refuse(f"{name} ({feature})")


def _convert(config: dict[str, Any]) -> ModelConfig:
    family = config["model_type"]
    rope = config["rope_parameters"]
    if config["hidden_act"] not in ("silu", "swish"):
        _refuse(f"hidden_act {config['hidden_act']!r}")
    if (fraction := rope.get("partial_rotary_factor") or 1) != 1:
        _refuse(f"partial_rotary_factor {fraction}")
    num_heads = config["num_attention_heads"]
    num_kv_heads = config["num_key_value_heads"] or num_heads
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    if num_heads % num_kv_heads:
        _refuse(f"num_attention_heads {num_heads} over num_key_value_heads {num_kv_heads}")
    if head_dim % 2:
        _refuse(f"head_dim {head_dim}, which is odd,")
    attention_bias = family in ("llama", "qwen3") and config["attention_bias"]
    return ModelConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_windows(config),
        max_positions=config["max_position_embeddings"],
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=_scaling(rope),
        norm_eps=config["rms_norm_eps"],
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config["mlp_bias"],
        tied_embeddings=config["tie_word_embeddings"],
    )


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    window = None if config["model_type"] == "llama" else config.get("sliding_window")
    kinds = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    for kind in sorted(set(kinds) - {"full_attention", "sliding_attention"}):
        _refuse(f"layer_types {kind!r}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    if kind != "llama3":
        _refuse(f"rope_type {kind!r}")
    return Llama3Scaling(
        float(rope["factor"]),
        float(rope["low_freq_factor"]),
        float(rope["high_freq_factor"]),
        rope["original_max_position_embeddings"],
    )


def _refuse(option: str) -> NoReturn:
    raise SetupError(f"{option} is not supported.")
