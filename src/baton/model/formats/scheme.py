"""Reads a config's `quantization_config`. What Baton cannot decode is refused by name.

The tensors' names and dtypes tell which format each matrix has. The config adds only what they
leave open.
"""

from dataclasses import dataclass
from typing import Any

from baton.errors import Unsupported

_COMPRESSED_FORMATS = (
    *(None, "dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)

# For each quant_method, the values that its options may have. None stands for a missing option.
_ALLOWED: dict[str, dict[str, tuple[object, ...]]] = {
    "awq": {"bits": (None, 4), "version": (None, "gemm"), "format": (None, "gemm")},
    "gptq": {
        "bits": (4, 8),
        "checkpoint_format": (None, "gptq", "gptq_v2"),
        "format": (None, "gptq", "gptq_v2"),
        "is_marlin_format": (None, False),
        "rotation": (None,),
    },
    "compressed-tensors": {"format": _COMPRESSED_FORMATS, "transform_config": (None, {})},
    "fp8": {"fmt": (None, "e4m3", "float8_e4m3fn")},
    "fbgemm_fp8": {},
    "modelopt": {"quant_algo": (None, "fp8", "fp8_per_channel_per_token", "nvfp4")},
    "mxfp4": {},
}


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    group_sizes: tuple[int, ...] = ()  # how many rows or columns may share a scale
    lowers_zeros: bool = False  # GPTQ's first format saves each zero point minus one.


def read_scheme(config: dict[str, Any]) -> Scheme:
    options = (config.get("text_config") or {}).get("quantization_config")
    if not (options := config.get("quantization_config") or options):
        return Scheme()
    method = _lower(options.get("quant_method"))
    if method not in _ALLOWED:
        raise Unsupported(f"quantization_config with quant_method {method!r}")
    _check(options, _ALLOWED[method])
    _check(options.get("sparsity_config") or {}, {"format": (None, "dense")})
    weights = [options]
    for group in (options.get("config_groups") or {}).values():
        _check(group, {"format": _COMPRESSED_FORMATS})
        weights.append(group.get("weights") or {})
        _check(weights[-1], {"num_bits": (None, 4, 8)})
    weights += (options.get("dynamic") or {}).values()  # GPTQModel's options for single layers
    sizes = list(options.get("weight_block_size", [128] if method == "fp8" else None) or [])
    for own in weights:
        block = own.get("block_structure") or []
        sizes += [own.get("group_size"), *(block.split("x") if isinstance(block, str) else block)]
    is_second = "gptq_v2" in (options.get("checkpoint_format"), options.get("format"))
    group_sizes = sorted({int(size) for size in sizes if size and int(size) > 0})
    return Scheme(method, tuple(group_sizes), lowers_zeros=method == "gptq" and not is_second)


def _check(options: dict[str, Any], allowed: dict[str, tuple[object, ...]]) -> None:
    for name, values in allowed.items():
        if _lower(value := options.get(name)) not in values:
            shown = "" if isinstance(value, dict) else f" {value!r}"
            raise Unsupported(f"quantization_config with {name}{shown}")


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
