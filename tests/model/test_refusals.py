"""What Baton cannot run is refused at load, by name."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from baton.api.served import ServedModel
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def load(model, **settings):
    settings = Settings(model=str(model), device="cpu", **settings)
    checkpoint = Checkpoint.find(settings.model)
    ServedModel(settings, checkpoint)
    return load_runner(settings, checkpoint)[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification is not"),
        (
            {"model_type": "deepseek_v2", "architectures": ["DeepseekV2"], "kv_lora_rank": 8},
            r"DeepseekV2 \(latent attention\) is not supported",
        ),
        ({"kv_lora_rank": 512}, r"kv_lora_rank \(latent attention\) is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "rope_type 'dynamic'"),
        (
            {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
            "'dynamic'",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"hidden_size": "wide"}, "config.json of .* is invalid"),
        ({"intermediate_size": 96}, r"has shape \[104, 64\]; config.json implies \[96, 64\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "tensor model.layers.1.* is not supported"),
    ],
)
def test_an_unsupported_configuration_is_named(model, change, message):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SetupError, match=message):
        load(model)


def test_a_tensor_of_another_dtype_is_named(model):
    file = model / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(tensors | {"model.norm.weight": torch.ones(64).char()}, file)
    with pytest.raises(SetupError, match=r"model\.norm\.weight is I8"):
        load(model)


@pytest.mark.parametrize(
    ("file", "missing", "cut"),
    [
        ("config.json", "has no config.json", "Cannot read config.json"),
        ("model.safetensors", "reads safetensors and GGUF", "Cannot read .*model.safetensors"),
        ("tokenizer.json", "tokenizer", "Cannot load the tokenizer"),
    ],
)
def test_a_missing_or_truncated_file_is_named(model, file, missing, cut):
    (model / file).write_bytes((model / file).read_bytes()[:100])
    with pytest.raises(SetupError, match=cut):
        load(model)
    (model / file).unlink()
    with pytest.raises(SetupError, match=missing):
        load(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_memory": "100TiB"}, "Too little memory: the weights"),
        ({"kv_cache_memory": 10}, "holds no request"),
        ({"max_model_len": 20_000}, r"\(20,000\) exceeds the model's 16,384 positions"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(model, settings, message):
    with pytest.raises(SetupError, match=message):
        load(model, **settings)


def test_the_context_is_lowered_to_what_the_pool_holds_with_a_notice(model, caplog):
    assert load(model, num_kv_blocks=10).limits.max_model_len == 160
    assert "lowered from 16,384 to 160" in caplog.text
