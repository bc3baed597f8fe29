"""What only DeepSeek-V4 has: its own quantized files, and entries that must not span blocks."""

import re

import pytest
import torch

from baton.errors import SetupError
from tests.drafters import read_tensors, write_tensors
from tests.model.logprobs import are_close, baton_logprobs, load_decoder, oracle_logprobs
from tests.quantized import change_config
from tests.tiny import load_oracle, write_checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def test_the_published_names_and_formats_give_the_dequantized_model(tmp_path):
    """Experts are pairs of FP4 in int8, other matrices are FP8, and each has a `.scale` in e8m0."""
    torch.manual_seed(0)
    model = write_checkpoint(tmp_path, "deepseek_v4", intermediate_size=64)
    dense, quantized = read_tensors(model), {}
    for name, tensor in dense.items():
        own = re.sub(r"^(model\.|lm_)", "", name).replace("embed_tokens", "embed")
        quantized[own] = tensor
        if re.search(r"\.w([123]|[qo]_[ab]|kv)\.", name) and "compressor" not in name:
            if ".experts." in name:
                codes, (height, width) = torch.randint(16, tensor.shape), (1, 32)
                values = E2M1[codes]
                quantized[own] = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.int8)
            else:
                quantized[own], (height, width) = (16 * tensor).to(torch.float8_e4m3fn), (32, 32)
                values = quantized[own].float()
            rows, columns = (
                torch.arange(len(tensor)) // height,
                torch.arange(tensor.shape[1]) // width,
            )
            scales = 2.0 ** torch.randint(-5, -3, (rows[-1] + 1, columns[-1] + 1))
            quantized[own.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
            dense[name] = (values * scales[rows][:, columns]).bfloat16()
    assert {"layers.0.attn.wo_a.scale", "layers.1.ffn.experts.5.w2.scale"} <= quantized.keys()
    write_tensors(model, dense)
    expected = oracle_logprobs(load_oracle(model))
    write_tensors(model, quantized | {"mtp.0.e_proj.weight": torch.ones(4, 4)})
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    change_config(model, quantization_config=scheme, expert_dtype="fp4")
    assert are_close(baton_logprobs(model, kernels="reference"), expected)


def test_a_table_that_names_a_missing_expert_is_refused(tmp_path):
    tensors = read_tensors(write_checkpoint(tmp_path, "deepseek_v4"))
    next(tensor for name, tensor in tensors.items() if "tid2eid" in name)[7, 1] = 6
    write_tensors(tmp_path, tensors)
    with pytest.raises(SetupError, match="tid2eid names experts that do not exist"):
        load_decoder(tmp_path)
