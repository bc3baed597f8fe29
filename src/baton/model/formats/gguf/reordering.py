"""Undoes what the conversion to GGUF does to the values of a tensor and to their order."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton.kernels.weight import Weight
from baton.model.part_specs import AttentionSpec, LinearAttentionSpec
from baton.model.spec import ModelSpec, layer_of

Undo = Callable[[Weight | Tensor], Weight | Tensor]


def find_undo(name: str, spec: ModelSpec, pairs_neighbours: bool) -> Undo:
    layer = layer_of(name)
    mixer = spec.layers[layer].mixer if layer is not None and layer < len(spec.layers) else None
    if isinstance(mixer, LinearAttentionSpec) and mixer.prefix in name:
        return partial(_group_heads, mixer, name.partition(mixer.prefix)[2])
    if isinstance(mixer, AttentionSpec) and pairs_neighbours and re.search(r"\.[qk]_proj\.", name):
        return partial(_pair_halves, mixer.head_dim)
    if name.endswith("norm.weight") and spec.final_norm.offset:
        # The conversion adds the offset to each norm, and the spec will add it again.
        return lambda gain: _dense(gain) - spec.final_norm.offset
    return lambda tensor: tensor


def _pair_halves(head_dim: int, tensor: Weight | Tensor) -> Weight | Tensor:
    """Each head gets its even elements first, and then its odd ones."""
    return _select(tensor, torch.arange(_count(tensor)).view(-1, head_dim // 2, 2).mT.flatten())


def _group_heads(mixer: LinearAttentionSpec, name: str, tensor: Weight | Tensor) -> Weight | Tensor:
    """GGUF has the first value head of each key head, then the second of each, and so on."""
    if name == "norm.weight":
        return tensor
    width = mixer.value_dim if re.match("in_proj_(qkv|z)|conv|out_proj", name) else 1
    places = torch.arange(mixer.num_heads * width).view(-1, mixer.num_key_heads, width)
    saved_at = places.transpose(0, 1).flatten()
    if name == "out_proj.weight":
        if not isinstance(tensor, Weight):
            return tensor[:, saved_at]
        is_in_order = mixer.num_key_heads in (1, mixer.num_heads)
        return tensor if is_in_order else replace(tensor, order=saved_at.argsort())
    num_before = _count(tensor) - len(saved_at)  # Queries and keys stay where they are.
    tensor = _select(tensor, torch.cat([torch.arange(num_before), num_before + saved_at]))
    return (-_dense(tensor).double()).log().float() if name == "A_log" else tensor


def _count(tensor: Weight | Tensor) -> int:
    return tensor.num_outputs if isinstance(tensor, Weight) else len(tensor)


def _select(tensor: Weight | Tensor, rows: Tensor) -> Weight | Tensor:
    return tensor.select_outputs(rows) if isinstance(tensor, Weight) else tensor[rows]


def _dense(tensor: Weight | Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, Weight) else tensor.float()
