"""Each family reads its tensors under their published names, and ignores none of them."""

import re
from pathlib import Path

import pytest
import torch

from baton.errors import SetupError
from baton.model import families
from tests.drafters import read_tensors, write_tensors
from tests.model.logprobs import are_close, baton_logprobs, load_decoder, oracle_logprobs
from tests.quantized import change_config
from tests.tiny import FAMILIES, MODEL_TYPES, load_oracle, write_checkpoint

VISION = re.compile("vision_tower|visual|projector")


def one_of_each_kind(names):
    """Of the text model's tensors, one of those whose names differ only in a layer or an expert."""
    kinds = {re.sub(r"\.\d+\.", ".", name): name for name in sorted(names)}
    return [name for name in kinds.values() if not VISION.search(name)]


def test_each_family_has_a_row_in_the_tests_and_in_the_docs():
    assert sorted([*MODEL_TYPES, "kimi_k2"]) == families.NAMES  # See the next test.
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)) == families.NAMES


def test_kimi_k2_which_transformers_lacks_is_deepseek_under_another_name(tmp_path):
    expected = baton_logprobs(write_checkpoint(tmp_path, "deepseek_v3"))
    change_config(tmp_path, model_type="kimi_k2")
    assert baton_logprobs(tmp_path).equal(expected)


@pytest.mark.parametrize("name", families.NAMES)
def test_a_family_takes_under_60_lines(name):
    assert len(Path(families.find(name).__file__).read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("phi3", "model.layers.1.self_attn.qkv_proj.weight"),
        ("gemma3", "language_model.model.embed_tokens.weight"),
        ("mistral3", "language_model.lm_head.weight"),
        ("granitemoe", "model.layers.1.block_sparse_moe.input_linear.weight"),
        ("granitemoe", "model.layers.1.block_sparse_moe.router.layer.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.5.w3.weight"),
        ("minimax_m2", "model.layers.1.block_sparse_moe.e_score_correction_bias"),
        ("qwen3_moe", "model.layers.1.mlp.experts.5.up_proj.weight"),
        ("glm4_moe", "model.layers.1.mlp.experts.11.up_proj.weight"),
        ("deepseek_v3", "model.layers.1.mlp.experts.11.up_proj.weight"),
        ("kimi_k25", "language_model.model.embed_tokens.weight"),
        ("qwen3_next", "model.layers.0.linear_attn.in_proj_qkvz.weight"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("lfm2", "model.layers.0.conv.conv.weight"),
        ("granitemoehybrid", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("nemotron_h", "backbone.layers.3.mixer.experts.11.up_proj.weight"),
        ("gemma4", "model.language_model.embed_tokens_per_layer.weight"),
        ("gpt_oss", "model.layers.1.mlp.experts.gate_up_proj_bias"),
    ],
)
def test_the_tiny_checkpoints_have_the_published_names(tmp_path, family, published):
    """transformers renames tensors back as it saves. The other tests rely on that."""
    assert published in read_tensors(write_checkpoint(tmp_path, family))


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_published_names_and_transformers_own_give_the_same_model(tmp_path, family):
    published = write_checkpoint(tmp_path / "published", family)
    logprobs = baton_logprobs(published)
    assert are_close(logprobs, oracle_logprobs(load_oracle(published)))
    renamed = write_checkpoint(tmp_path / "renamed", family, as_published=False)
    assert torch.equal(baton_logprobs(renamed), logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_tensor_and_an_extra_one_are_refused(tmp_path, family):
    tensors = read_tensors(write_checkpoint(tmp_path, family))
    for index, name in enumerate(one_of_each_kind(tensors)):
        write_tensors(tmp_path, {other: t for other, t in tensors.items() if other != name})
        with pytest.raises(SetupError, match="has no tensor"):
            # The weight cache reads every tensor before it misses one, so only the first uses it.
            load_decoder(tmp_path, **{"weight_cache_size": 0} if index else {})
    for extra in (f"{name}_scale" for name in one_of_each_kind(tensors)[-2:]):
        write_tensors(tmp_path, tensors | {extra: torch.ones(1)})
        with pytest.raises(SetupError, match=f"tensor {extra} is not supported"):
            load_decoder(tmp_path)


def test_the_layers_for_multi_token_prediction_are_left_out(tmp_path):
    model = write_checkpoint(tmp_path, "glm4_moe", num_nextn_predict_layers=1)
    tensors, expected = read_tensors(model), baton_logprobs(model)
    write_tensors(model, tensors | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)})
    assert torch.equal(baton_logprobs(model), expected)
    write_tensors(model, tensors | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    with pytest.raises(SetupError, match=r"model\.layers\.3\.eh_proj\.weight is not supported"):
        load_decoder(model)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, "mixtral"))
    write_tensors(tmp_path, tensors | {"model.layers.0.mlp.gate.weight": torch.ones(6, 64)})
    with pytest.raises(SetupError, match=r"both .*block_sparse_moe\.gate.* and .*mlp\.gate"):
        load_decoder(tmp_path)
