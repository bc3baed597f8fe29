"""Builds the parts of DeepSeek's sparse and compressed attention, and of its residual streams."""

from baton.errors import Unsupported
from baton.model import builders as build
from baton.model.part_specs import CompressedSpec, CompressorSpec, IndexerSpec, StreamsSpec
from baton.model.tensor_specs import LinearSpec, NormSpec, Split

_LAYER_NORM_EPS = 1e-6  # transformers uses this, whatever the config says.
_SPARSE = "compressed_sparse_attention"

_V4_MODULES = {"attn": "self_attn", "ffn": "mlp", "attn_sink": "sinks", "ape": "position_bias"}
_V4_MODULES |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_V4_MODULES |= {"wq_a": "q_a_proj", "wq_b": "q_b_proj", "q_norm": "q_a_norm", "wkv": "kv_proj"}
_V4_MODULES |= {"wgate": "gate_proj", "wo_a": "o_a_proj", "wo_b": "o_b_proj"}
_V4_MODULES |= {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj", "embed": "embed_tokens"}
V4_RENAMES = (
    (r"^(model\.)?(lm_)?head\.", "lm_head."),
    (r"^(?!model\.|lm_head\.)", "model."),
    *((rf"\.{theirs}\b", f".{ours}") for theirs, ours in _V4_MODULES.items()),
    (r"\.hc_head_", ".hc_head.hc_"),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"self_attn\.indexer\.(compressor\.)?", "self_attn.compressor.indexer."),
    (r"indexer\.weights_proj", "indexer.scorer.weights_proj"),
    (r"(self_attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
)
"""From the names of DeepSeek's own files to those of transformers' modules."""


def indexer(config: build.Config, *, pairs_neighbours: bool) -> IndexerSpec:
    """DeepSeek-V3.2's indexer, which chooses single tokens to attend to."""
    name, width = "self_attn.indexer", config.index_head_dim
    if not config.q_lora_rank or width < config.qk_rope_head_dim:
        raise Unsupported(
            f"an indexer with q_lora_rank {config.q_lora_rank} and index_head_dim {width}"
        )
    return IndexerSpec(
        top_k=config.index_topk,
        head_dim=width,
        query=_whole({f"{name}.wq_b": config.index_n_heads * width}, config.q_lora_rank),
        weights=_whole({f"{name}.weights_proj": config.index_n_heads}, config.hidden_size),
        key=_whole({f"{name}.wk": width}, config.hidden_size),
        key_norm=NormSpec(f"{name}.k_norm", width, _LAYER_NORM_EPS),
        pairs_neighbours=pairs_neighbours,
    )


def compressed_attention(config: build.Config, kind: str) -> CompressedSpec:
    """`kind` is one of DeepSeek-V4's `layer_types`."""
    num_heads, width, rank = config.num_attention_heads, config.head_dim, config.q_lora_rank
    if num_heads % config.o_groups:
        raise Unsupported(f"o_groups {config.o_groups} over {num_heads} heads")
    if not config.sliding_window or config.sliding_window < 1:
        raise Unsupported(f"sliding_window {config.sliding_window}")
    is_plain, name = kind == "sliding_attention", "self_attn.compressor"
    rope = config.rope_parameters["main" if is_plain else "compress"]
    narrowed = config.o_groups * config.o_lora_rank
    return CompressedSpec(
        num_heads=num_heads,
        head_dim=width,
        window=config.sliding_window,
        rope=build.rotation(config, width, rope, may_be_partial=True),
        input=_whole({"self_attn.q_a_proj": rank, "self_attn.kv_proj": width}, config.hidden_size),
        query_norm=build.norm(config, "self_attn.q_a_norm", rank),
        key_norm=build.norm(config, "self_attn.kv_norm", width),
        query=build.linear({"self_attn.q_b_proj": num_heads * width}, rank, False, Split.OUTPUTS),
        head_norm=build.norm(config, None, width),
        sinks="self_attn.sinks",
        compressor=None if is_plain else _compressor(config, kind, name, "pooled", width),
        indexer=_pooled_indexer(config, f"{name}.indexer") if kind == _SPARSE else None,
        num_groups=config.o_groups,
        grouped_output="self_attn.o_a_proj",
        output=build.linear(
            {"self_attn.o_b_proj": config.hidden_size}, narrowed, False, Split.INPUTS
        ),
    )


def streams(config: build.Config, prefix: str, *, is_for_head: bool = False) -> StreamsSpec:
    norm = build.norm(config, None, config.hc_mult * config.hidden_size)
    num_iterations = 0 if is_for_head else max(1, config.hc_sinkhorn_iters)
    return StreamsSpec(prefix, config.hc_mult, norm, config.hc_eps, num_iterations)


def _pooled_indexer(config: build.Config, name: str) -> IndexerSpec:
    count, width = config.index_n_heads, config.index_head_dim
    return IndexerSpec(
        top_k=config.index_topk,
        head_dim=width,
        query=_whole({f"{name}.q_b_proj": count * width}, config.q_lora_rank),
        weights=_whole({f"{name}.scorer.weights_proj": count}, config.hidden_size),
        compressor=_compressor(config, _SPARSE, name, "index", width),
    )


def _compressor(
    config: build.Config, kind: str, name: str, plane: str, width: int
) -> CompressorSpec:
    outputs = dict.fromkeys(
        (f"{name}.kv_proj", f"{name}.gate_proj"), (1 + (kind == _SPARSE)) * width
    )
    return CompressorSpec(
        plane=plane,
        ratio=config.compress_rates[kind],
        overlaps=kind == _SPARSE,
        input=_whole(outputs, config.hidden_size),
        bias=f"{name}.position_bias",
        norm=build.norm(config, f"{name}.kv_norm", width),
    )


def _whole(outputs: dict[str, int], num_inputs: int) -> LinearSpec:
    return build.linear(outputs, num_inputs, False, Split.NOTHING)
