"""Tiny quantized checkpoints, each with a dense twin that holds its dequantized weights.

The libraries that define a format write it or decode it. Those of GPTQ, FBGEMM and ModelOpt need a
GPU, so their layouts are written out here.
"""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.tiny import write_checkpoint

# Two tensor shards cut the MLP within a group of 32.
SHAPE = {"hidden_size": 64, "intermediate_size": 160}
GROUP = 32


def compressed(preset, format, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = None
    arguments = scheme.weights = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(format)

    def write(weight):
        groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
        low, high, state = groups.amin(-1), groups.amax(-1), {"weight": weight}
        if preset == "NVFP4":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        parts = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return parts | {"input_scale": torch.ones(1)}, compressor.decompress(parts, scheme)[
            "weight"
        ]

    group = {"targets": ["Linear"], "weights": arguments.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": format}
    return write, config | {"config_groups": {"group_0": group}}


def fp8_blocks(scale_format, name):
    options = SimpleNamespace(weight_block_size=[16, 32], scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=options)
    config = {"quant_method": "fp8", "weight_block_size": options.weight_block_size, "fmt": name}

    def write(weight):
        codes, scales = Fp8Quantize(quantizer)._quantize_one("x.weight", weight).values()
        dense = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, dense

    return write, config


def modelopt():
    write_nvfp4, _ = compressed("NVFP4", "nvfp4-pack-quantized")

    def write(weight):
        parts, dense = write_nvfp4(weight)
        second = 1 / parts.pop("weight_global_scale")[0]
        return {"weight": parts.pop("weight_packed"), "weight_scale_2": second, **parts}, dense

    return write, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def fp8_plain(method, dims):
    """A scale for each row, or for the whole matrix."""

    def write(weight):
        scale = weight.abs().amax(dims, keepdim=dims == 1) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale

    return write, {"quant_method": method}


def random_words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq():
    converter = AutoAWQConverter(group_size=GROUP)

    def write(weight):
        (outputs, inputs), groups = weight.shape, weight.shape[1] // GROUP
        qweight, qzeros = random_words(inputs, outputs // 8), random_words(groups, outputs // 8)
        scales = (0.02 + 0.02 * torch.rand(groups, outputs)).half()
        codes, scale, zero = converter._convert_gemm_module(qweight, scales, qzeros)
        dense = (codes.unflatten(1, (-1, GROUP)) - zero[..., None]) * scale.float()[..., None]
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, dense.flatten(1)

    return write, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}


def gptq(bits, desc_act=False, checkpoint_format="gptq"):
    def pack_rows(codes):
        words = codes.unflatten(0, (-1, 32 // bits)) << torch.arange(0, 32, bits)[:, None]
        return words.sum(1).to(torch.int32)

    def write(weight):
        (outputs, inputs), top = weight.shape, 2**bits - 1
        # The order comes from the activations, so matrices with the same input share it.
        shuffled = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        g_idx = (shuffled if desc_act else torch.arange(inputs)) // GROUP
        scales = ((0.8 + 0.4 * torch.rand(inputs // GROUP, outputs)) / top).half()
        zeros = torch.randint(top // 3, 2 * top // 3, scales.shape)
        zeros[0, ::5] = 0
        codes = ((weight.T / scales[g_idx]).round().long() + zeros[g_idx]).clamp(0, top)
        saved_zeros = zeros - int(checkpoint_format == "gptq")  # A -1 borrows within its word.
        parts = {"qweight": pack_rows(codes), "qzeros": pack_rows(saved_zeros.T).T}
        parts |= {"scales": scales, "g_idx": g_idx.int(), "bias": torch.zeros(outputs)}
        return parts, ((codes - zeros[g_idx]) * scales[g_idx].float()).T

    options = {"bits": bits, "group_size": GROUP, "checkpoint_format": checkpoint_format}
    return write, {"quant_method": "gptq", "desc_act": desc_act} | options


def mxfp4():
    def write(stack):
        count, inputs, outputs = stack.shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
        dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"blocks": blocks, "scales": scales}, dense

    return write, {"quant_method": "mxfp4"}


FORMATS = {
    "FP8 blocks": partial(fp8_blocks, "float", "float8_e4m3fn"),
    "FP8 blocks with ue8m0": partial(fp8_blocks, "ue8m0", "e4m3"),
    "FP8 rows": partial(compressed, "FP8_DYNAMIC", "float-quantized"),
    "FP8 rows from FBGEMM": partial(fp8_plain, "fbgemm_fp8", 1),
    "FP8 from ModelOpt": partial(fp8_plain, "modelopt", (0, 1)),
    "W8A8": partial(compressed, "W8A8", "int-quantized"),
    "W8A16": partial(compressed, "W8A16", "pack-quantized", group_size=GROUP),
    "W4A16": partial(compressed, "W4A16", "pack-quantized", group_size=GROUP),
    "W4A16 with zero points": partial(compressed, "W4A16_ASYM", "pack-quantized", group_size=GROUP),
    "NVFP4": partial(compressed, "NVFP4", "nvfp4-pack-quantized"),
    "NVFP4 from ModelOpt": modelopt,
    "MXFP4 from compressed-tensors": partial(compressed, "MXFP4", "mxfp4-pack-quantized"),
    "AWQ": awq,
    "GPTQ": partial(gptq, 4),
    "GPTQ in act order": partial(gptq, 4, desc_act=True),
    "GPTQ v2 in 8 bits": partial(gptq, 8, checkpoint_format="gptq_v2"),
    "MXFP4": mxfp4,
}


def write_quantized(folder, format, family=None):
    """Returns the quantized checkpoint and its twin."""
    family = family or ("gpt_oss" if format == "MXFP4" else "llama")
    twin = write_checkpoint(folder / "twin", family, torch.float32, **SHAPE)
    model = shutil.copytree(twin, folder / "model")
    torch.manual_seed(0)
    write, options = FORMATS[format]()
    dense, saved = load_file(twin / "model.safetensors"), {}
    for name, tensor in dense.items():
        if format == "MXFP4" and name.endswith("_proj"):
            prefix = f"{name}_"
        elif format != "MXFP4" and name.endswith(("_proj.weight", "w1.weight", "w2.weight")):
            prefix = name.removesuffix("weight")
        else:
            saved[name] = tensor
            continue
        parts, weight = write(tensor)
        dense[name] = weight.float().contiguous()
        saved |= {prefix + part: value.contiguous() for part, value in parts.items()}
    save_file(dense, twin / "model.safetensors", {"format": "pt"})
    save_file(saved, model / "model.safetensors", {"format": "pt"})
    change_config(model, quantization_config=options)
    return model, twin


def change_config(model, **changes):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
