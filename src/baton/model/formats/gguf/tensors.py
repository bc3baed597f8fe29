"""Lists a GGUF file's tensors under the spec's names, and undoes what the conversion did."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.weight import Weight
from baton.model.formats.gguf import blocks
from baton.model.formats.gguf.config import ROPE_DIVISORS, find_architecture
from baton.model.formats.gguf.file import GgufFile, TensorInfo
from baton.model.formats.stored import Parts, Stored
from baton.model.spec import ModelSpec, layer_prefix

log = logging.getLogger(__name__)

_DENSE = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def list_tensors(file: GgufFile, spec: ModelSpec) -> dict[str, Stored]:
    pairs_neighbours, tensors = find_architecture(file).pairs_neighbours, {}
    for saved_name, whole in file.tensors.items():
        for name, info in _rename(saved_name, whole, spec):
            is_rotated = pairs_neighbours and re.search(r"\.[qk]_proj\.", name)
            head_dim = spec.layers[0].mixer.head_dim if is_rotated else None
            # The conversion adds Gemma's offset to each norm, and the spec will add it again.
            shift = spec.final_norm.offset if name.endswith("norm.weight") else 0
            tensors[name] = Stored(
                name=saved_name,
                format=info.type.name,
                dtype=None if info.type in blocks.TYPES else _DENSE.get(info.type, torch.bfloat16),
                shape=info.shape,
                num_elements=math.prod(info.shape),
                num_bytes=info.num_bytes,
                read=partial(_read, info),
                decode=partial(_decode, info.type, head_dim, shift),
            )
    _check_other_types(file)
    return tensors


def _rename(name: str, info: TensorInfo, spec: ModelSpec) -> Iterator[tuple[str, TensorInfo]]:
    """A stack of experts becomes a tensor for each. An unknown name stays, and will be refused."""
    module, _, ending = name.rpartition(".")
    if name == ROPE_DIVISORS:
        return
    if not (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module, re.ASCII)):
        yield f"{_NAMES[module]}.{ending}" if module in _NAMES else name, info
        return
    prefix, names = layer_prefix(int(match[1])), {"ffn_norm": spec.layers[0].ffn_norm.name}
    if (stack := re.fullmatch(r"ffn_(gate|up|down)_exps", match[2])) and len(info.shape) == 3:
        first = replace(info, shape=info.shape[1:])
        for index in range(info.shape[0]):
            expert = replace(first, offset=first.offset + index * first.num_bytes)
            yield f"{prefix}mlp.experts.{index}.{stack[1]}_proj.{ending}", expert
    elif own := (_LAYER_NAMES | names).get(match[2]):
        yield f"{prefix}{own}.{ending}", info
    else:
        yield name, info


def _check_other_types(file: GgufFile) -> None:
    others = {info.type for info in file.tensors.values()} - blocks.TYPES - _DENSE.keys()
    for kind in sorted(others):
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise SetupError(f"Cannot serve {file.path}: {kind.name} is not supported.") from None
    if others:
        log.warning(
            f"Baton has no kernels for {', '.join(sorted(kind.name for kind in others))}, so those "
            "tensors are dequantized to 16 bits. A Q4_K_M file takes less memory, and runs faster."
        )


def _read(info: TensorInfo) -> Parts:
    return {"rows": torch.from_numpy(info.map())}


def _decode(
    kind: Type, head_dim: int | None, shift: float, parts: Parts, shape: tuple[int, ...]
) -> Weight | Tensor:
    rows = parts["rows"]
    if kind in _DENSE:
        rows = rows.view(_DENSE[kind])
    elif kind not in blocks.TYPES or len(shape) != 2:
        with np.errstate(all="ignore"):
            rows = torch.from_numpy(gguf.dequantize(rows.numpy(), kind))
    if head_dim:  # Each head gets its even elements first, and then its odd ones.
        rows = rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if not rows.is_floating_point():
        return blocks.decode(kind, rows)
    return rows.float() - shift if shift else rows
