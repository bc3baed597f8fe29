"""Each quantized format gives the logprobs of transformers on the dequantized weights."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from baton.errors import SetupError
from baton.model.adapters import AdapterFiles
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.formats import rounding, safetensors_decoders, stored
from baton.model.formats.gguf import blocks
from baton.model.weights import Weights
from tests.gguf_files import write_gguf
from tests.model.logprobs import TOKENS, baton_logprobs, oracle_logprobs
from tests.model.test_family_shards import dense_projections, load_ranks, run_ranks
from tests.quantized import FORMATS, change_config, write_quantized
from tests.tiny import load_oracle, write_adapter, write_checkpoint

# Bounds on the mean error of all logprobs. The reference kernels only dequantize, and the C kernels
# also round activations to 8 bits. compressed-tensors decodes 4-bit floats to bfloat16.
EXACT, ROUNDED = 1e-4, 0.06

BLOCKS = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"]
K_QUANTS = ["Q4_K", "Q5_K", "Q6_K"]
ALL_FORMATS = [*FORMATS, *(f"GGUF {name}" for name in BLOCKS + K_QUANTS)]


def write(folder, format, family=None):
    if format in FORMATS:
        return write_quantized(folder, format, family)
    kind = Type[format.removeprefix("GGUF ")]
    wide = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    return write_gguf(
        folder, family or "llama", kind=kind, **wide if kind.name.endswith("_K") else {}
    )


def error_of(actual, twin):
    return float((actual - oracle_logprobs(load_oracle(twin))).abs().mean())


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_logprobs_match_transformers_on_the_dequantized_weights(tmp_path, format):
    model, twin = write(tmp_path, format)
    tolerance = ROUNDED if "NVFP4" in format else EXACT
    assert error_of(baton_logprobs(model, kernels="reference"), twin) < tolerance
    assert error_of(baton_logprobs(model), twin) < ROUNDED
    assert error_of(run_ranks(load_ranks(model, 2, 1)), twin) < ROUNDED


@pytest.mark.parametrize(
    "format", ["W4A16", "AWQ", "GPTQ", "NVFP4", "MXFP4", "GGUF Q4_0", "GGUF Q5_1", "GGUF Q4_K"]
)
def test_a_wrong_nibble_order_breaks_the_bound(tmp_path, monkeypatch, format):
    def swapped(packed, width, dim):
        return stored.unpack_bits(packed, width, dim).flip(dim)

    model, twin = write(tmp_path, format)
    for module in (blocks, safetensors_decoders):
        monkeypatch.setattr(module, "unpack_bits", swapped)
    assert error_of(baton_logprobs(model, weight_cache_size=0), twin) > 5 * ROUNDED


def test_zero_points_that_are_off_by_one_break_the_bound(tmp_path):
    model, twin = write(tmp_path, "GPTQ")
    options = FORMATS["GPTQ"]()[1] | {"checkpoint_format": "gptq_v2"}
    assert error_of(baton_logprobs(model), twin) < ROUNDED
    change_config(model, quantization_config=options)  # This must also miss the weight cache.
    assert error_of(baton_logprobs(model), twin) > 5 * ROUNDED


@pytest.mark.parametrize("format", ["FP8 blocks", "AWQ"])
def test_quantized_experts_match_transformers(tmp_path, format):
    model, twin = write_quantized(tmp_path, format, "mixtral")
    assert error_of(baton_logprobs(model, kernels="reference"), twin) < EXACT
    assert error_of(run_ranks(load_ranks(model, 2, 2)), twin) < 2 * ROUNDED


@pytest.mark.parametrize("format", ["GPTQ in act order", "GGUF Q8_0"])
def test_an_adapter_on_sharded_quantized_weights_matches_peft(tmp_path, format):
    model, twin = write(tmp_path, format)
    oracle = write_adapter(tmp_path / "adapter", twin, target_modules=dense_projections(twin))
    ranks = load_ranks(model, 2, 2)
    for rank in ranks:
        rank.put_adapter(0, AdapterFiles.read(str(tmp_path / "adapter")).factors(rank.spec))
    adapted = run_ranks(ranks, [(0, torch.arange(len(TOKENS)))])
    assert (adapted - oracle_logprobs(oracle)).abs().mean() < ROUNDED
    assert error_of(adapted, twin) > 5 * ROUNDED


@pytest.mark.parametrize(("kind", "steps"), [("int8", 250), ("int4", 13)])
def test_quantizing_at_load_stays_within_a_step_of_each_weight(kind, steps):
    matrix = torch.randn(3000, 300).bfloat16()
    matrix[0], matrix[1, :32] = 0, 0.5
    errors = (rounding.quantize(matrix, kind).dequantize() - matrix).abs()
    assert (errors <= matrix.abs().amax(1, keepdim=True) / steps).all()


@pytest.mark.parametrize("family", ["llama-biased-tied", "gpt_oss", "phi3"])
def test_any_checkpoint_can_be_quantized_at_load(tmp_path, family):
    model = write_checkpoint(tmp_path, family)
    errors = [
        error_of(baton_logprobs(model, quantization=q), model) for q in (None, "int8", "int4")
    ]
    assert errors[0] < EXACT < errors[1] < 3 * ROUNDED < errors[2] < 20 * ROUNDED


@pytest.mark.parametrize("format", ["AWQ", "GGUF Q4_0"])
def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path, format):
    with pytest.raises(SetupError, match="quantized already, so leave --quantization out"):
        baton_logprobs(write(tmp_path, format)[0], quantization="int8")


def test_a_checkpoint_that_has_only_kv_scales_is_served(tmp_path):
    expected = baton_logprobs(write_checkpoint(tmp_path))
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    save_file(tensors, tmp_path / "model.safetensors")
    change_config(tmp_path, quantization_config={"quant_method": "compressed-tensors"})
    assert baton_logprobs(tmp_path).equal(expected)


def test_memory_is_planned_for_the_quantized_size(tmp_path):
    def count(model, quantization=None):
        checkpoint = Checkpoint.find(str(model))
        weights = Weights(checkpoint, read_config(checkpoint), quantization)
        sizes = weights.count_bytes(torch.bfloat16, packs_codes=True)
        return sizes["model.layers.0.mlp.down_proj.weight"]

    model, twin = write(tmp_path, "GGUF Q4_0")
    assert count(model) / count(twin) == pytest.approx(1.15 * 4.5 / 16, rel=0.01)
    assert 0.28 < count(twin, "int4") / count(twin) < 0.32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv' is not"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3 is not"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin' is not"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24' is not"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "'W4A16_AWQ' is not"),
        ("awq", "config.json of .* is invalid"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, options, message):
    change_config(write_checkpoint(tmp_path), quantization_config=options)
    with pytest.raises(SetupError, match=message):
        read_config(Checkpoint.find(str(tmp_path)))


@pytest.mark.parametrize(
    ("format", "part", "change", "message"),
    [
        ("GPTQ", "qzeros", None, r"up_proj.weight \(GPTQ\) lacks its qzeros"),
        ("GPTQ", "g_idx", torch.zeros_like, "g_idx that does not form groups of 32"),
        ("GPTQ", "bias", torch.ones_like, "up_proj.bias is not supported"),
        ("AWQ", "scales", lambda t: t / 0, "scale that is infinite or NaN"),
        ("AWQ", "qweight", lambda t: t[1:], r"qweight in the shape \[63, 20\]"),
        ("FP8 blocks", "weight_scale_inv", None, "is F8_E4M3 and has no scales"),
        ("FP8 blocks", "weight_scale_inv", lambda t: t[3:], "does not fit a matrix of"),
        ("NVFP4", "weight_global_scale", None, "lacks its global_scale"),
    ],
)
def test_an_inconsistent_matrix_is_named(tmp_path, format, part, change, message):
    model, _ = write(tmp_path, format)
    tensors, name = load_file(model / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    original = tensors.pop(name)
    save_file(tensors | ({name: change(original)} if change else {}), model / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        baton_logprobs(model)
