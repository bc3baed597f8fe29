"""Matrices in GPU memory. A 4-bit code takes half a byte, and a code of 5 to 8 bits a whole one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.weight import Coding, Factor, Weight

FP8_GROUP = 128  # For a product in FP8, each run of this many columns must have one scale.
_ROW_BYTES = 16  # Rows of codes begin at multiples of this, so that loads can be that wide.


@dataclass(frozen=True)
class Packed:
    """A `Weight` on the device, or a stack of like ones with their outputs one after the other."""

    codes: Tensor  # Of two 4-bit codes, the first is in the low half of their byte.
    coding: Coding
    zero: int
    num_inputs: int
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...]
    order: Tensor | None  # [matrices, columns], in int32

    @classmethod
    def of(cls, weight: Weight, device: torch.device, dtype: torch.dtype) -> "Packed":
        """A dense weight gets `dtype`."""
        codes, order = weight.codes, weight.order
        codes = codes[:, : weight.num_inputs] if order is None else codes
        if weight.is_dense:
            codes = codes.to(dtype)
        else:
            per_byte = 8 // weight.coding.bits
            codes = functional.pad(codes, (0, -codes.shape[1] % (per_byte * _ROW_BYTES)))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4 if per_byte == 2 else codes

        def move(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

        scales, offsets = (
            tuple(Factor(move(factor.values), factor.group) for factor in factors)
            for factors in (weight.scales, weight.offsets)
        )
        order = None if order is None else move(order[None].int())
        return cls(
            move(codes), weight.coding, weight.zero, weight.num_inputs, scales, offsets, order
        )

    @classmethod
    def stack(cls, all: Sequence["Packed"]) -> "Packed":
        """They must have the same `form`."""

        def join(factors: Sequence[tuple[Factor, ...]]) -> tuple[Factor, ...]:
            alike = zip(*factors, strict=True)
            return tuple(Factor(torch.cat([f.values for f in fs]), fs[0].group) for fs in alike)

        orders = [packed.order for packed in all if packed.order is not None]
        return replace(
            all[0],
            codes=torch.cat([packed.codes for packed in all]),
            scales=join([packed.scales for packed in all]),
            offsets=join([packed.offsets for packed in all]),
            order=torch.cat(orders) if orders else None,
        )

    @property
    def form(self) -> object:
        factors = [(f.values.dtype, f.values.shape, f.group) for f in self.scales + self.offsets]
        columns = self.order is None, self.num_columns
        return self.coding, self.zero, self.codes.shape, columns, len(self.scales), factors

    @property
    def num_columns(self) -> int:
        return self.num_inputs if self.order is None else self.order.shape[1]

    @property
    def is_plain_fp8(self) -> bool:
        """Whether the tensor cores can take its codes as they are."""
        if self.coding is not Coding.E4M3 or self.offsets or self.order is not None:
            return False
        return all(f.group % FP8_GROUP == 0 or f.group >= self.num_inputs for f in self.scales)

    def unpack(self, outputs: Tensor | slice = slice(None)) -> Weight:
        codes = self.codes[outputs]
        if self.coding is not Coding.DENSE and self.coding.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        scales, offsets = (
            tuple(Factor(factor.values[outputs], factor.group) for factor in factors)
            for factors in (self.scales, self.offsets)
        )
        codes, order = codes[:, : self.num_columns], None if self.order is None else self.order[0]
        return Weight(codes, self.num_inputs, self.coding, self.zero, scales, offsets, order)


@dataclass(frozen=True)
class CudaMatrix:
    """Fused projections that were saved in different formats stay separate parts."""

    parts: tuple[Packed, ...]
    bias: Tensor | None
    count: int = 1  # A stack has a matrix and a bias for each expert.

    @classmethod
    def stack(cls, all: Sequence["CudaMatrix"], dtype: torch.dtype) -> "CudaMatrix":
        """Matrices of different forms are widened to a common one."""
        forms = [[part.form for part in matrix.parts] for matrix in all]
        if forms.count(forms[0]) == len(forms):
            parts = tuple(map(Packed.stack, zip(*(matrix.parts for matrix in all), strict=True)))
        else:
            whole = Weight.join([part.unpack() for matrix in all for part in matrix.parts])
            packed = Packed.of(whole, whole.codes.device, dtype)
            order = None if packed.order is None else packed.order.repeat(len(all), 1)
            parts = (replace(packed, order=order),)
        biases = [matrix.bias for matrix in all if matrix.bias is not None]
        return cls(parts, torch.cat(biases) if biases else None, len(all))

    @property
    def num_outputs(self) -> int:
        return sum(len(part.codes) for part in self.parts) // self.count

    @property
    def dense(self) -> Tensor | None:
        """The whole matrix, if torch can multiply with it as it is."""
        first, *others = self.parts
        return first.codes if first.coding is Coding.DENSE and not others else None
