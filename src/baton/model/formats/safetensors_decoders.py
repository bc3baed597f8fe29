"""Decodes the quantized formats that are saved in safetensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.weight import Coding, Factor, Weight
from baton.model.formats.scheme import Scheme
from baton.model.formats.stored import Inconsistent, Parts, powers_of_two, unpack_bits

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Output i of a word's eight is in this nibble.


class _Matrix:
    """Hands out each part of a matrix once, checked against the matrix's shape."""

    def __init__(self, parts: Parts, shape: tuple[int, ...], scheme: Scheme) -> None:
        self.unused = dict(parts)
        self.num_outputs, self.num_inputs = shape
        self.scheme = scheme

    def has(self, name: str) -> bool:
        return name in self.unused

    def take(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        """Takes a part, and checks its dtype and, if one is given, its shape."""
        if (part := self.unused.pop(name, None)) is None:
            raise Inconsistent(f"lacks its {name}")
        if part.dtype not in dtypes:
            raise Inconsistent(f"has its {name} in {part.dtype}")
        if shape and part.shape != shape:
            sizes = f"{list(part.shape)}; config.json implies {list(shape)}"
            raise Inconsistent(f"has its {name} in the shape {sizes}")
        return part

    def take_scale(self, name: str, group_sizes: tuple[int, ...] = ()) -> Factor:
        values = self.take(name, _FLOATS + _EXPONENTS)
        values = powers_of_two(values) if values.dtype in _EXPONENTS else values
        return self.spread(values, name, group_sizes)

    def spread(self, values: Tensor, name: str, group_sizes: tuple[int, ...] = ()) -> Factor:
        """Expands values for a tensor, channel, group or block to one row for each output."""
        grid = values.reshape(-1, 1) if values.ndim < 2 else values
        sizes = group_sizes or self.scheme.group_sizes
        height = _find_size(self.num_outputs, len(grid), (1, *sizes))
        width = _find_size(self.num_inputs, grid.shape[1], sizes)
        if not (height and width and grid.ndim == 2):
            raise Inconsistent(
                f"has its {name} in the shape {list(values.shape)}, which does not fit a matrix of "
                f"{[self.num_outputs, self.num_inputs]} in groups of {list(sizes)}"
            )
        return Factor(grid[torch.arange(self.num_outputs) // height], width)

    def integers(self, codes: Tensor, bits: int, scale: Factor, zeros: Tensor | None) -> Weight:
        """`codes` and `zeros` are unsigned, and `zeros` has the shape of the scale."""
        middle = 1 << bits - 1
        weight = Weight(codes, self.num_inputs, Coding(f"uint{bits}"), middle, (scale,))
        if zeros is not None and (zeros != middle).any():
            above = Factor((zeros.int() - middle).to(torch.int8), scale.group)
            values = scale.values if scale.values.itemsize > 1 else scale.values.float()
            weight = replace(weight, offsets=(above, Factor(-values, scale.group)))
        if not self.has("g_idx"):
            return weight
        groups, order = self.take("g_idx", (torch.int32, torch.int64), self.num_inputs).sort(
            stable=True
        )
        if groups.max() < 0:
            return weight  # compressed-tensors fills it with -1 where it is not used.
        if not torch.equal(groups.long(), torch.arange(self.num_inputs) // scale.group):
            raise Inconsistent(f"has a g_idx that does not form groups of {scale.group}")
        if torch.equal(order, torch.arange(self.num_inputs)):
            return weight
        return replace(weight, codes=codes.index_select(1, order), order=order)


def _fp8(matrix: _Matrix) -> Weight:
    codes = matrix.take("weight", (torch.float8_e4m3fn,), matrix.num_outputs, matrix.num_inputs)
    if ((codes := codes.view(torch.uint8)) & 0x7F).max() == 0x7F:
        raise Inconsistent("holds NaN")
    if matrix.has("zero_point") and matrix.take("zero_point", _FLOATS).float().any():
        raise Inconsistent("has zero points, which FP8 cannot have")
    scale = matrix.take_scale("scale_inv" if matrix.has("scale_inv") else "scale")
    return Weight(codes, matrix.num_inputs, Coding.E4M3, scales=(scale,))


def _fp4(matrix: _Matrix) -> Weight:
    """MXFP4 has an exponent for each 32 inputs, and NVFP4 a float for each 16 and one for all."""
    num_outputs, num_inputs = matrix.num_outputs, matrix.num_inputs
    if matrix.has("blocks"):
        shape = (num_outputs, -(-num_inputs // 32), 16)
        packed = matrix.take("blocks", (torch.uint8,), *shape).flatten(1)
    else:
        name = "packed" if matrix.has("packed") else "weight"
        packed = matrix.take(name, (torch.uint8, torch.int8), num_outputs, -(-num_inputs // 2))
        packed = packed.view(torch.uint8)
    name = "scales" if matrix.has("scales") else "scale"
    is_mx = matrix.has(name) and matrix.unused[name].dtype in _EXPONENTS
    scales = [matrix.take_scale(name, (32,) if is_mx else (16,))]
    if not is_mx and matrix.has("scale_2"):  # from ModelOpt
        scales.append(matrix.take_scale("scale_2"))
    elif not is_mx:
        divisor = matrix.take_scale("global_scale")
        scales.append(replace(divisor, values=1 / divisor.values.float()))
    codes = unpack_bits(packed, 4, -1).flatten(1)[:, :num_inputs]
    return Weight(codes, num_inputs, Coding.E2M1, scales=tuple(scales))


def _int8(matrix: _Matrix) -> Weight:
    codes = matrix.take("weight", (torch.int8,), matrix.num_outputs, matrix.num_inputs)
    scale = matrix.take_scale("scale")
    return matrix.integers(
        codes.view(torch.uint8) ^ 0x80, 8, scale, _signed_zeros(matrix, 8, scale)
    )


def _packed_integers(matrix: _Matrix) -> Weight:
    """compressed-tensors packs codes along the inputs, and zero points along the outputs."""
    num_outputs, num_inputs = matrix.num_outputs, matrix.num_inputs
    shape = matrix.take("shape", (torch.int32, torch.int64), 2).tolist()
    if shape != [num_outputs, num_inputs]:
        raise Inconsistent(f"has shape {shape}; config.json implies {[num_outputs, num_inputs]}")
    bits = 8 if matrix.unused["packed"].shape[-1:] == (_count_words(num_inputs, 8),) else 4
    packed = matrix.take("packed", (torch.int32,), num_outputs, _count_words(num_inputs, bits))
    scale = matrix.take_scale("scale")
    zeros: Tensor | None
    if matrix.has("zero_point") and matrix.unused["zero_point"].dtype == torch.int32:
        shape = [_count_words(num_outputs, bits), scale.values.shape[1]]
        zeros = _unpack(matrix.take("zero_point", (torch.int32,), *shape).T, bits, num_outputs).T
    else:
        zeros = _signed_zeros(matrix, bits, scale)
    return matrix.integers(_unpack(packed, bits, num_inputs), bits, scale, zeros)


def _awq(matrix: _Matrix) -> Weight:
    """AWQ saves everything transposed, and packs along the outputs."""

    def take_nibbles(name: str, num_rows: int) -> Tensor:
        packed = matrix.take(name, (torch.int32,), num_rows, _count_words(matrix.num_outputs, 4))
        words = torch.unflatten(_unpack(packed, 4, 8 * packed.shape[1]).T, 0, (-1, 8))
        return words[:, _AWQ_PLACES].flatten(0, 1)[: matrix.num_outputs]

    scale = _transposed_scale(matrix)
    zeros = take_nibbles("qzeros", scale.values.shape[1]) if matrix.has("qzeros") else None
    return matrix.integers(take_nibbles("qweight", matrix.num_inputs), 4, scale, zeros)


def _gptq(matrix: _Matrix) -> Weight:
    """GPTQ saves everything transposed. It packs as compressed-tensors does."""
    num_outputs, num_inputs = matrix.num_outputs, matrix.num_inputs
    bits = 8 if matrix.unused["qweight"].shape[:1] == (_count_words(num_inputs, 8),) else 4
    packed = matrix.take("qweight", (torch.int32,), _count_words(num_inputs, bits), num_outputs)
    scale = _transposed_scale(matrix)
    shape = scale.values.shape[1], _count_words(num_outputs, bits)
    words = matrix.take("qzeros", (torch.int32,), *shape)
    # GPTQ subtracts the ones from whole words, with borrows, so they are added back to whole words.
    if matrix.scheme.lowers_zeros:
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zeros = _unpack(words, bits, num_outputs).T
    return matrix.integers(_unpack(packed.T, bits, num_inputs), bits, scale, zeros)


def _transposed_scale(matrix: _Matrix) -> Factor:
    return matrix.spread(matrix.take("scales", _FLOATS).transpose(0, -1), "scales")


def _signed_zeros(matrix: _Matrix, bits: int, scale: Factor) -> Tensor | None:
    if not matrix.has("zero_point"):
        return None
    zeros = matrix.spread(matrix.take("zero_point", (torch.int8,)), "zero_point")
    if zeros.group != scale.group:
        raise Inconsistent("has zero points and scales for different groups")
    return zeros.values.int() + (1 << bits - 1)


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes in each row of int32, from the lowest bits up."""
    packed = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return unpack_bits(packed, bits, -1).flatten(1)[:, :count]


def _count_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // 32)


def _find_size(length: int, num_groups: int, sizes: tuple[int, ...]) -> int | None:
    fitting = (size for size in (length, *sizes) if -(-length // size) == num_groups)
    return min(fitting, key=lambda size: length % size, default=None)


@dataclass(frozen=True)
class Format:
    name: str
    is_packed: bool  # A byte may hold two codes.
    _decode: Callable[[_Matrix], Weight]

    def decode(self, scheme: Scheme, parts: Parts, shape: tuple[int, ...]) -> Weight:
        if len(shape) != 2:
            raise Inconsistent("is quantized, which only a matrix can be")
        weight = self._decode(matrix := _Matrix(parts, shape, scheme))
        for name in matrix.unused:
            raise Inconsistent(f"has a {name}, which {self.name} does not have")
        return weight


# By the name and the dtype of the part that holds the codes.
_FORMATS = {
    ("weight", "F8_E4M3"): Format("FP8", False, _fp8),
    ("weight", "I8"): Format("W8", False, _int8),
    ("weight", "U8"): Format("FP4", True, _fp4),
    ("packed", "U8"): Format("FP4", True, _fp4),
    ("blocks", "U8"): Format("MXFP4", True, _fp4),
    ("packed", "I32"): Format("packed integers", True, _packed_integers),
}
_BY_METHOD = {"awq": Format("AWQ", True, _awq), "gptq": Format("GPTQ", True, _gptq)}


def find(dtypes: dict[str, str], scheme: Scheme) -> Format | None:
    """The format of a matrix whose parts have these dtypes."""
    if "qweight" in dtypes:
        return _BY_METHOD.get(scheme.method or "")
    if scheme.method == "fp8" and dtypes.get("weight") == "I8":  # DeepSeek-V4's experts
        return _FORMATS["weight", "U8"]
    return next((_FORMATS[part] for part in dtypes.items() if part in _FORMATS), None)
