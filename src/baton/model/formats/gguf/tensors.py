"""Lists a GGUF file's tensors under the spec's names."""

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
from baton.model.formats.gguf import blocks, reordering
from baton.model.formats.gguf.architectures import find_architecture
from baton.model.formats.gguf.config import ROPE_DIVISORS
from baton.model.formats.gguf.file import GgufFile, TensorInfo
from baton.model.formats.stored import Parts, Stored
from baton.model.spec import ModelSpec, layer_prefix

log = logging.getLogger(__name__)

_DENSE = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

# A key is a GGUF name without its layer prefix, with or without its suffix. A fused tensor maps to
# several of the spec's names, separated by spaces.
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}
_Named = Iterator[tuple[str, TensorInfo]]


def list_tensors(file: GgufFile, spec: ModelSpec) -> dict[str, Stored]:
    architecture, shapes, tensors = find_architecture(file), spec.adaptable_shapes(), {}
    for saved_name, whole in file.tensors.items():
        if saved_name == ROPE_DIVISORS or _is_drafting(saved_name, file, spec):
            continue
        for name, info in _rename(saved_name, whole, _NAMES | architecture.names, shapes):
            if any(re.search(pattern, name) for pattern in spec.names.unused):
                continue
            info = _restore_shape(name, info)
            undo = reordering.find_undo(name, spec, architecture.pairs_neighbours)
            tensors[name] = Stored(
                name=saved_name,
                format=info.type.name,
                dtype=None if info.type in blocks.TYPES else _DENSE.get(info.type, torch.bfloat16),
                shape=info.shape,
                num_elements=math.prod(info.shape),
                num_bytes=info.num_bytes,
                read=partial(_read, info),
                decode=partial(_decode, info.type, undo),
            )
    _check_other_types(file)
    return tensors


def _is_drafting(name: str, file: GgufFile, spec: ModelSpec) -> bool:
    num_blocks = file.metadata[f"{file.metadata['general.architecture']}.block_count"]
    return name.startswith(tuple(f"blk.{i}." for i in range(len(spec.layers), num_blocks)))


def _rename(
    saved_name: str, info: TensorInfo, names: dict[str, str], shapes: dict[str, tuple[int, int]]
) -> _Named:
    """A stack of experts becomes a tensor for each. An unknown name stays, and will be refused."""
    match = re.fullmatch(r"blk\.(\d+)\.(.+)", saved_name, re.ASCII)
    prefix, name = (layer_prefix(int(match[1])), match[2]) if match else ("", saved_name)
    module, _, ending = name.rpartition(".")
    stack = re.fullmatch(r"ffn_(gate|up|down|gate_up)_exps", module)
    parts = [prefix + part for part in names.get(module, "").split()]
    if name in names:
        yield prefix + names[name], info
    elif stack and len(info.shape) == (3 if ending == "weight" else 2):
        kinds = stack[1].split("_")
        for index, expert in enumerate(_split(info, [1] * info.shape[0])):
            expert = replace(expert, shape=info.shape[1:])
            halves = _split(expert, [info.shape[1] // len(kinds)] * len(kinds))
            for kind, half in zip(kinds, halves, strict=True):
                yield f"{prefix}mlp.experts.{index}.{kind}_proj.{ending}", half
    elif len(parts) == 1:
        yield f"{parts[0]}.{ending}", info
    elif sum(sizes := [shapes.get(part, (0, 0))[0] for part in parts]) == info.shape[0]:
        yield from zip((f"{part}.{ending}" for part in parts), _split(info, sizes), strict=True)
    else:
        yield saved_name, info


def _split(info: TensorInfo, sizes: list[int]) -> Iterator[TensorInfo]:
    """Parts of the tensor's first axis."""
    offset = info.offset
    for size in sizes:
        yield (part := replace(info, shape=(size, *info.shape[1:]), offset=offset))
        offset += part.num_bytes


def _restore_shape(name: str, info: TensorInfo) -> TensorInfo:
    """The conversion drops axes of length one."""
    if re.search(r"\.conv(1d)?\.weight$", name) or name.endswith("shared_expert_gate.weight"):
        rank = 2 if "expert" in name else 3
        if len(info.shape) == rank - 1:
            return replace(info, shape=(*info.shape[:-1], 1, info.shape[-1]))
    return info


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
    kind: Type, undo: reordering.Undo, parts: Parts, shape: tuple[int, ...]
) -> Weight | Tensor:
    rows = parts["rows"]
    if kind in _DENSE:
        return undo(rows.view(_DENSE[kind]))
    if kind in blocks.TYPES and len(shape) == 2:
        return undo(blocks.decode(kind, rows))
    with np.errstate(all="ignore"):
        return undo(torch.from_numpy(gguf.dequantize(rows.numpy(), kind)))
