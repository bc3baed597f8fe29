"""No family ignores a config option: each change is served as by transformers, or refused by name.

The options come from transformers' config classes, so a new family or a new option is tested
without being listed here.
"""

import json

import pytest
import safetensors.torch
import transformers

from baton.errors import SetupError
from tests.model.logprobs import are_close, baton_logprobs, oracle_logprobs
from tests.tiny import MODEL_TYPES, YARN, make_config, random_model

WITH_ROPE = [family for family in MODEL_TYPES if family != "nemotron_h"]

# These concern training, generation's defaults, images or transformers' own outputs.
WITHOUT_EFFECT_ON_LOGITS = set(transformers.PreTrainedConfig().to_dict()) | {
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "initializer_range"),
    *("output_router_logits", "router_aux_loss_coef", "vision_config"),
    *("image_token_index", "boi_token_index", "eoi_token_index", "mm_tokens_per_image"),
    *("projector_hidden_act", "vision_feature_layer", "spatial_merge_size"),
    *("audio_config", "image_token_id", "video_token_id", "audio_token_id", "boi_token_id"),
    *("eoi_token_id", "boa_token_id", "eoa_token_index", "vision_start_token_id"),
    *("vision_end_token_id", "projection_hidden_size", "projection_layer_norm_eps"),
}

# Values to try. Any other option must be a flag or a number, for which `values_for` has a rule.
VALUES = {
    "rms_norm_eps": [0.3],
    "hidden_act": ["gelu_pytorch_tanh", "relu"],
    "hidden_activation": ["silu", "relu"],
    "head_dim": [32],
    "sliding_window": [None, 5],
    "layer_types": [
        ["full_attention", kind] for kind in ("sliding_attention", "linear_attention", "conv")
    ],
    "layers_block_type": [["full_attention", "linear_attention", "linear_attention", "mlp"]],
    "mlp_layer_types": [["sparse", "dense"], ["moe", "hash_moe"]],
    "indexer_types": [["full", "shared"]],
    "scoring_func": ["sigmoid", "relu"],
    "mtp_layers_block_type": [["full_attention"]],
    "full_attn_idxs": [[0]],
    "q_lora_rank": [None, 16],
    "moe_latent_size": [None],
    "position_embedding_type": [None, "nope"],
    "time_step_limit": [[0.6, 0.7]],
    "mlp_hidden_act": ["silu"],
    "mamba_hidden_act": ["relu"],
    "mamba_ssm_cache_dtype": ["bfloat16"],
    "use_bidirectional_attention": ["vision", "all", True],
    "num_experts": [4],
    "top_k_experts": [1],
    "moe_intermediate_size": [48],
    "no_rope_layers": [[0, 1]],
    "mlp_only_layers": [[], [1]],
    "first_k_dense_replace": [0],
    "n_shared_experts": [0, 1],
    "n_group": [1, 2],
    "topk_group": [1],
    "attn_logit_softcapping": [2.0],
    "final_logit_softcapping": [2.0],
    "partial_rotary_factor": [0.25],
    "rope_type": ["default", "linear", "dynamic"],
    "is_causal": [False],
    "beta_fast": [4.0],
    "beta_slow": [0.1],
    "attention_factor": [1.7],
    "truncate": [False, True],
}
# transformers reads these with getattr, so they can matter where the config class lacks them.
UNDECLARED = ("head_dim", "sliding_window", "layer_types", "is_causal")
UNDECLARED_OF_ROPE = ("partial_rotary_factor",)
UNDECLARED_OF_YARN = ("beta_fast", "beta_slow", "attention_factor", "truncate")


def values_for(name, value):
    if name in VALUES:
        return [other for other in VALUES[name] if other != value]
    assert isinstance(value, int | float), f"Add {name} to VALUES or WITHOUT_EFFECT_ON_LOGITS."
    return [not value] if isinstance(value, bool) else [2 * value or type(value)(1)]


def changes(options):
    """The name of each option, with a copy of `options` in which that one has another value."""
    undeclared = [
        *(UNDECLARED if "hidden_size" in options else ()),
        *(UNDECLARED_OF_ROPE if "rope_type" in options else ()),
        *(UNDECLARED_OF_YARN if options.get("rope_type") == "yarn" else ()),
    ]
    for name, value in (dict.fromkeys(undeclared) | options).items():
        if name in WITHOUT_EFFECT_ON_LOGITS:
            continue
        if isinstance(value, dict):
            yield from ((inner, options | {name: changed}) for inner, changed in changes(value))
        else:
            yield from ((name, options | {name: other}) for other in values_for(name, value))


def write_model(folder, options):
    """Returns transformers' logprobs, or None if it cannot run a model with these options."""
    (folder / "config.json").write_text(json.dumps(options))
    try:
        model = random_model(transformers.AutoConfig.from_pretrained(folder))
        expected = oracle_logprobs(model)
    except Exception:  # transformers has no one class of error for a config that makes no sense.
        return None
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return expected


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_each_option_is_served_as_by_transformers_or_refused_by_name(tmp_path, family):
    options = make_config(family).to_dict()
    served, problems = set(), []
    for name, changed in changes(options):
        if (expected := write_model(tmp_path, changed)) is None:
            continue
        try:
            if are_close(baton_logprobs(tmp_path, weight_cache_size=0), expected):
                served.add(name)
            else:
                problems.append(f"With another {name}, the logprobs differ.")
        except SetupError as error:
            if name not in str(error):
                problems.append(f"With another {name}, the error does not name it: {error}")
    assert problems == []
    # Granite 4's hidden size must match the size of its Mamba heads, so it cannot change alone.
    assert ("mamba_d_state" if family == "granitemoehybrid" else "hidden_size") in served
    assert served & {"rms_norm_eps", "norm_eps", "layer_norm_epsilon"}
    assert ("rope_theta" in served) == (family in WITH_ROPE)


@pytest.mark.parametrize("scaling", ["yarn", "longrope"])
@pytest.mark.parametrize("family", WITH_ROPE)
def test_each_family_stretches_its_context_as_transformers_does(tmp_path, family, scaling):
    if (family, scaling) == ("phi3", "yarn"):
        scaling = "su"  # Phi-3's config has no YaRN, but it does have an old name for long rope.
    options = make_config(family).to_dict()
    text = options.get("text_config", options)
    rope = text["rope_parameters"]
    rope = rope.get("full_attention") or rope.get("compress") or rope
    if family.startswith("gemma4"):  # It has no long rope, and only its own kind rotates partly.
        scaling = "proportional" if scaling == "longrope" else scaling
        rope["partial_rotary_factor"] = 1 if scaling == "yarn" else 0.25
    rope |= YARN | {"rope_type": scaling}
    text["head_dim"] = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    if scaling in ("longrope", "su"):
        pairs = range(int(text["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2)
        rope |= {"short_factor": [1.0 for _ in pairs], "long_factor": [1.5 + i for i in pairs]}
        text["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    expected = write_model(tmp_path, options)
    assert are_close(baton_logprobs(tmp_path), expected)


OLD_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
OLD_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [3.0] * 6}


@pytest.mark.parametrize(
    ("family", "spelling"),
    [
        ("qwen3_moe", {"rope_scaling": OLD_YARN}),
        ("gpt_oss", {"rope_scaling": OLD_YARN | {"truncate": False}}),
        ("glm4_moe", {"rope_scaling": None, "partial_rotary_factor": 0.25}),
        ("minimax_m2", {"rotary_dim": 4}),
        (
            "phi3",
            {"rope_scaling": OLD_LONG_ROPE, "original_max_position_embeddings": 32}
            | {"partial_rotary_factor": 0.75},
        ),
        (
            "gemma3_text",
            {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
            | {"layer_types": None, "sliding_window_pattern": 2},
        ),
    ],
)
def test_the_older_spellings_of_published_configs_are_served(tmp_path, family, spelling):
    options = make_config(family).to_dict()
    for newer in ("rope_parameters", "partial_rotary_factor"):
        options.pop(newer, None)
    expected = write_model(tmp_path, options | {"rope_theta": 700.0} | spelling)
    assert are_close(baton_logprobs(tmp_path), expected)
