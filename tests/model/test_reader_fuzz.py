"""A damaged checkpoint either loads and runs, or is refused in one line."""

import json
import os
import random

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from baton.api.served import ServedModel
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.settings import Settings
from tests.gguf_files import write_gguf
from tests.model.logprobs import baton_logprobs
from tests.quantized import FORMATS, change_config, write_quantized

NUM_SEEDS = int(os.environ.get("READER_FUZZ_SEEDS", 150))
NUMBERS = [0, 1, 2, 3, 7, 8, 12, 14, 31, 39, 64, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1]


def is_refused(model, seed):
    try:
        if model.is_file():
            ServedModel(Settings(model=str(model)), Checkpoint.find(str(model)))
        baton_logprobs(model, weight_cache_size=0)
    except SetupError as error:
        assert "\n" not in str(error) and len(str(error)) < 600, f"seed {seed}"
        return True
    except BaseException as error:
        error.add_note(f"seed {seed}")
        raise
    return False


@pytest.mark.parametrize("family", ["llama3", "granitemoe", "gemma3_text"])
def test_damaged_gguf_files(tmp_path, family):
    model, _ = write_gguf(tmp_path, family, Type.Q4_1)
    clean = model.read_bytes()
    tensors = Checkpoint.find(str(model)).gguf.tensors
    data_start, vocabulary = min(t.offset for t in tensors.values()), clean.index(b"tokenizer.")
    regions = [(0, vocabulary), (0, data_start), (data_start - 1500, data_start), (0, len(clean))]
    outcomes = set()
    for seed in range(NUM_SEEDS):
        draw, data = random.Random(seed), bytearray(clean)
        at = draw.randrange(*draw.choice(regions))
        match draw.randrange(4):
            case 0:
                data[at] ^= 1 << draw.randrange(8)
            case 1:
                data[at : at + 4] = draw.choice(NUMBERS).to_bytes(4, "little")
            case 2:
                data[at : at + 8] = draw.randbytes(8)
            case 3:
                del data[at : draw.choice([at + 1, None])]
        model.unlink()  # The last round's file may still be mapped.
        model.write_bytes(data)
        outcomes.add(is_refused(model, seed))
    assert outcomes == {True, False}


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_safetensors(tmp_path, format):
    model, _ = write_quantized(tmp_path, format)
    file, options = model / "model.safetensors", FORMATS[format]()[1]
    clean = {name: tensor.clone() for name, tensor in load_file(file).items()}
    names, outcomes = sorted(name for name in clean if "_proj" in name), set()
    changes = [
        lambda t: t,
        lambda t: t.reshape(-1),
        lambda t: t[None],
        lambda t: t.reshape(-1)[0],
        lambda t: torch.atleast_1d(t)[1:],
        lambda t: torch.atleast_1d(t)[..., 1:],
        lambda t: torch.atleast_1d(t).transpose(0, -1),
        lambda t: torch.cat([torch.atleast_1d(t)] * 2),
        lambda t: torch.atleast_1d(t).view(torch.uint8).random_().view(t.dtype),
        *(lambda t, dtype=dtype: t.float().to(dtype) for dtype in (torch.int32, torch.uint8)),
        *(lambda t, dtype=dtype: t.float().to(dtype) for dtype in (torch.half, torch.double)),
    ]
    for seed in range(NUM_SEEDS // 4):
        draw, tensors, edited = random.Random(seed), dict(clean), json.loads(json.dumps(options))
        torch.manual_seed(seed)
        tensor = tensors.pop(name := draw.choice(names)).clone()
        if (kind := draw.randrange(8)) == 0:
            name = draw.choice(names).replace("q_proj", "k_proj")
        elif kind == 1:
            edited[draw.choice(list(edited))] = draw.choice([None, -1, 7, "x", [], [3], {"a": 1}])
        if kind != 2:
            tensors[name] = draw.choice(changes)(tensor).contiguous()
        file.unlink()
        save_file(tensors, file)
        change_config(model, quantization_config=edited)
        outcomes.add(is_refused(model, seed))
    assert True in outcomes
