"""Reads LoRA adapters in PEFT's format. What Baton does not implement is refused by name."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from baton.errors import SetupError
from baton.model.spec import ModelSpec

_FILES = ("adapter_config.json", "adapter_model.safetensors")
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_EXPERTS = re.compile(r"\.(experts|block_sparse_moe\.(in|out)put_linear)\b")
_REFUSED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
    "arrow_config",
    "kasa_config",
)
# The other values of init_lora_weights, such as pissa, also change the base model's weights.
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_DAMAGE = (
    SafetensorError,
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    ArithmeticError,
    RecursionError,
    re.error,
)

Factors = dict[str, tuple[Tensor, Tensor]]
"""By a projection's name in the spec, the A and B whose product B A adds to its weight."""


@dataclass(frozen=True)
class AdapterFiles:
    options: bytes
    weights: bytes

    @classmethod
    def read(cls, path: str) -> "AdapterFiles":
        try:
            return cls(*((Path(path) / name).read_bytes() for name in _FILES))
        except (OSError, ValueError) as error:
            wanted = " and ".join(_FILES)
            raise SetupError(f"{path} is not a folder with {wanted}: {error}.") from error

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.weights, xxhash.xxh32_intdigest(self.options))

    def factors(self, spec: ModelSpec) -> Factors:
        """The A and B matrices in float32. B is multiplied by the adapter's scale."""
        try:
            options = json.loads(self.options)
            tensors = safetensors.torch.load(self.weights)
            _refuse_experts(tensors)
            _check_options(options)
            if not tensors:
                raise SetupError("The adapter has no tensors.")
            shapes = spec.adaptable_shapes()
            names = _find_projections(tensors, spec, shapes)
            return {
                own: _pair(tensors, saved, shapes[own], options) for own, saved in names.items()
            }
        except _DAMAGE as error:
            raise SetupError(f"The adapter's files are damaged: {error}.") from error


def _check_options(options: dict[str, Any]) -> None:
    if options.get("peft_type", "LORA") != "LORA":
        raise SetupError(f"The adapter is of type {options['peft_type']}; Baton runs LORA.")
    refused = [name for name in _REFUSED_OPTIONS if options.get(name)]
    if str(options.get("init_lora_weights") or False).lower() not in _INITS_THAT_KEEP_THE_BASE:
        refused.append("init_lora_weights")
    for name in refused:
        raise SetupError(f"The adapter's option {name} ({options[name]}) is not supported.")


def _refuse_experts(tensor_names: Iterable[str]) -> None:
    for name in filter(_EXPERTS.search, tensor_names):
        raise SetupError(
            f"The adapter changes the experts ({name}), which is not supported. Train it on the "
            "attention and the dense MLP projections alone."
        )


def _find_projections(
    tensor_names: Iterable[str], spec: ModelSpec, shapes: dict[str, tuple[int, int]]
) -> dict[str, str]:
    """The name in the adapter of each projection that it changes, by the name in the spec."""
    names = {}
    for tensor_name in sorted(tensor_names):
        match = _TENSOR.fullmatch(tensor_name)
        if match and (name := spec.names.translate(match[1])) is None:
            continue  # It adapts a part that plays no role for text, such as a vision tower.
        if match is None or name not in shapes:
            raise SetupError(
                f"The adapter's tensor {tensor_name} is not supported: Baton adapts the attention "
                "and the dense MLP projections of the model's layers."
            )
        names[name] = match[1]
    return names


def _pair(
    tensors: dict[str, Tensor], name: str, shape: tuple[int, int], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    a, b = (tensors.get(f"base_model.model.{name}.lora_{half}.weight") for half in "AB")
    if a is None or b is None:
        raise SetupError(f"The adapter has only one of the two factors for {name}.")
    rank = len(a)
    if not rank or a.shape != (rank, shape[1]) or b.shape != (shape[0], rank):
        raise SetupError(
            f"The adapter is for another model: its factors for {name} are {list(b.shape)} and "
            f"{list(a.shape)}, but the weight is {list(shape)}."
        )
    patterns = (options.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha = next(alphas, options.get("lora_alpha", 8))
    scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
    a, b = a.float(), b.float() * scale
    if not (a.isfinite().all() and b.isfinite().all()):
        raise SetupError(f"The adapter's factors for {name} are not finite numbers.")
    return a, b
