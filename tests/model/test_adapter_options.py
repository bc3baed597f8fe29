"""An adapter's option is either served as PEFT would, or refused by name."""

import dataclasses
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

from baton.errors import SetupError
from baton.model.adapters import AdapterFiles
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from tests.tiny import write_adapter

SERVED = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"}
# Baton sees the effect of these options in the names and shapes of the adapter's tensors.
SHOWN_BY_TENSORS = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying"),
}
WITHOUT_EFFECT_ON_INFERENCE = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_config", "megatron_core", "runtime_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config", "qalora_group_size"),
}
OTHERS = {field.name for field in dataclasses.fields(peft.LoraConfig)} - (
    SERVED | SHOWN_BY_TENSORS | WITHOUT_EFFECT_ON_INFERENCE
)


@pytest.fixture
def read_factors(tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model)

    def read(**options):
        file = tmp_path / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | options))
        config = read_config(Checkpoint.find(str(tiny_model)))
        return AdapterFiles.read(str(tmp_path)).factors(config)

    return read


@pytest.mark.parametrize("method", [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_an_initialisation_that_keeps_the_base_gives_pefts_weights(
    read_factors, tiny_model, tmp_path, method
):
    factors = read_factors(init_lora_weights=method)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    merged = peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload()
    saved = safetensors.torch.load_file(tiny_model / "model.safetensors")
    for name, (a, b) in factors.items():
        expected = merged.get_parameter(f"{name}.weight")
        torch.testing.assert_close(saved[f"{name}.weight"] + b @ a, expected)


@pytest.mark.parametrize(
    "method", ["astra", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga", "not invented yet"]
)
def test_any_other_initialisation_is_named(read_factors, method):
    with pytest.raises(SetupError, match=rf"init_lora_weights \({method}\) is not supported"):
        read_factors(init_lora_weights=method)


@pytest.mark.parametrize("option", sorted(OTHERS))
def test_every_other_option_that_peft_has_is_named(read_factors, option):
    with pytest.raises(SetupError, match=f"option {option} "):
        read_factors(**{option: True})
