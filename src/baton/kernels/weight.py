"""A matrix between the readers of checkpoints and the kernels, whatever format it was saved in.

A dense weight is just its floats. A quantized weight has one small code for each element, and

    element = (the value of its code - zero) * scale + offset

where the scale and the offset are each a product of up to two *factors*, and a factor has one value
for each output and group of columns. Two factors keep formats such as Q4_K small, whose 6-bit scale
for each 32 columns is itself scaled for each 256.

Column j usually multiplies input j. Otherwise `order` names each column's input. GPTQ needs this to
keep its groups together, and so does a cut through a group, which is filled up with padding.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

SMALLEST_GROUP = 16
"""After `select_inputs`, every factor is constant over each run of this many columns."""


class Coding(Enum):
    DENSE = "dense"
    UINT4 = "uint4"
    UINT5 = "uint5"
    UINT6 = "uint6"
    UINT8 = "uint8"
    E2M1 = "e2m1"  # the 4-bit floats of MXFP4 and NVFP4
    E4M3 = "e4m3"  # FP8

    @property
    def bits(self) -> int:
        return {"e2m1": 4, "e4m3": 8}.get(self.value) or int(self.value.removeprefix("uint"))

    @property
    def is_integer(self) -> bool:
        return self.value.startswith("uint")


@dataclass(frozen=True)
class Factor:
    values: Tensor  # [outputs, groups], in int8, float8_e4m3fn or a float of 16 or 32 bits
    group: int  # the columns that share a value; the last group may be short

    def spread(self, num_columns: int, step: int = 1) -> Tensor:
        """The value at every `step`th column, in float32."""
        columns = torch.arange(0, num_columns, step, device=self.values.device)
        return self.values.float()[:, columns // self.group]

    def select(self, columns: Tensor) -> "Factor":
        """The factor of a weight that has only these columns."""
        groups = columns // self.group
        changes = groups.diff().nonzero()[:, 0] + 1
        group = math.gcd(*changes.tolist()) or len(columns)
        return Factor(self.values[:, groups[::group]], group)


@dataclass(frozen=True)
class Weight:
    codes: Tensor  # [outputs, columns]; one uint8 for each code, or the floats of a dense weight
    num_inputs: int  # Without an order, any further columns are padding.
    coding: Coding = Coding.DENSE
    zero: int = 0
    scales: tuple[Factor, ...] = ()
    offsets: tuple[Factor, ...] = ()  # No factors means no offset.
    order: Tensor | None = None  # int64; the input of each column, or -1 for padding

    @classmethod
    def of(cls, weight: "Weight | Tensor") -> "Weight":
        return weight if isinstance(weight, Weight) else cls(weight, weight.shape[1])

    @property
    def num_outputs(self) -> int:
        return len(self.codes)

    @property
    def is_dense(self) -> bool:
        return self.coding is Coding.DENSE

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets

    def is_like(self, other: "Weight") -> bool:
        """Whether the two can be joined as they are."""
        return self._form() == other._form()

    def to(self, device: torch.device) -> "Weight":
        """Always copies, so that the checkpoint's file need not stay mapped."""
        order = None if self.order is None else self.order.to(device)
        return replace(self._map(lambda tensor: tensor.to(device, copy=True)), order=order)

    def select_outputs(self, outputs: slice | Tensor) -> "Weight":
        return self._map(lambda tensor: tensor[outputs])

    def select_inputs(self, start: int, stop: int) -> "Weight":
        if self.is_dense:
            return Weight.of(self.codes[:, start:stop])
        inputs = self._inputs()
        kept = ((inputs >= start) & (inputs < stop)).nonzero()[:, 0]
        # Each run of columns with the same factors is padded, with copies of its last column.
        runs = sum((kept // factor.group for factor in self.factors), torch.zeros_like(kept))
        _, run_of, lengths = runs.unique_consecutive(return_inverse=True, return_counts=True)
        padding = -lengths % SMALLEST_GROUP
        places = torch.arange(len(kept)) + (padding.cumsum(0) - padding)[run_of]
        order = torch.full((len(kept) + int(padding.sum()),), -1)
        columns = order.index_put((places,), kept).cummax(0).values
        order[places] = inputs[kept] - start
        in_order = torch.equal(order[: stop - start], torch.arange(stop - start))
        is_whole = len(columns) == len(kept) == self.codes.shape[1]
        return replace(
            self,
            codes=self.codes if is_whole else self.codes.index_select(1, columns),
            num_inputs=stop - start,
            scales=tuple(factor.select(columns) for factor in self.scales),
            offsets=tuple(factor.select(columns) for factor in self.offsets),
            order=None if in_order else order,
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[outputs, inputs]"""
        if self.is_dense:
            return self.codes.to(dtype)
        if self.coding is Coding.E4M3:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.coding is Coding.E2M1:
            values = _e2m1_values(self.codes.device)[self.codes.int()]
        else:
            values = self.codes.float().sub_(self.zero)
        values *= self._multiply(self.scales)
        if self.offsets:
            values += self._multiply(self.offsets)
        if self.order is None:
            return values[:, : self.num_inputs].to(dtype)
        return values[:, self.order.argsort()[-self.num_inputs :]].to(dtype)

    @staticmethod
    def join(weights: Sequence["Weight"]) -> "Weight":
        """One weight with the outputs of all. Unlike weights are first widened to a common form."""
        if len(weights) == 1:
            return weights[0]
        if not all(map(weights[0].is_like, weights[1:])):
            weights = _widen(weights)
        factors = [
            replace(factor, values=torch.cat([weight.factors[i].values for weight in weights]))
            for i, factor in enumerate(weights[0].factors)
        ]
        return weights[0]._with(torch.cat([weight.codes for weight in weights]), factors)

    @staticmethod
    def split_unlike(weights: Sequence["Weight"]) -> list[list["Weight"]]:
        """Cut the weights into runs, each of which can be joined without being widened."""
        runs = [[weights[0]]]
        for before, weight in pairwise(weights):
            runs += [] if weight.is_like(before) else [[]]
            runs[-1].append(weight)
        return runs

    def _with(self, codes: Tensor, factors: list[Factor]) -> "Weight":
        count = len(self.scales)
        scales, offsets = tuple(factors[:count]), tuple(factors[count:])
        return replace(self, codes=codes, scales=scales, offsets=offsets)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        factors = [Factor(change(factor.values), factor.group) for factor in self.factors]
        return self._with(change(self.codes), factors)

    def _inputs(self) -> Tensor:
        return torch.arange(self.num_inputs) if self.order is None else self.order

    def _columns(self) -> tuple[int, int, list[int] | None]:
        order = None if self.order is None else self.order.tolist()
        return self.num_inputs, self.codes.shape[1], order

    def _form(self) -> tuple[object, ...]:
        factors = [(factor.values.dtype, factor.group) for factor in self.factors]
        return self.coding, self.codes.dtype, self.zero, len(self.scales), factors, self._columns()

    def _multiply(self, factors: tuple[Factor, ...], step: int = 1) -> Tensor:
        first, *others = (factor.spread(self.codes.shape[1], step) for factor in factors)
        return math.prod(others, start=first)


@cache
def _e2m1_values(device: torch.device) -> Tensor:
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    return torch.cat([sizes, -sizes])


def _widen(weights: Sequence[Weight]) -> list[Weight]:
    """Integers get the widest coding, with float32 factors. Any other mix is dequantized."""
    if not all(w.coding.is_integer and w._columns() == weights[0]._columns() for w in weights):
        dtype = next((w.codes.dtype for w in weights if w.is_dense), torch.bfloat16)
        return [Weight.of(weight.dequantize(dtype)) for weight in weights]
    coding = max((weight.coding for weight in weights), key=lambda coding: coding.bits)
    group = math.gcd(*(factor.group for weight in weights for factor in weight.factors))
    widened = []
    for weight in weights:
        scale = weight._multiply(weight.scales, group)
        offset = weight._multiply(weight.offsets, group) if weight.offsets else 0
        scales, offsets = (Factor(scale, group),), (Factor(offset - weight.zero * scale, group),)
        widened.append(replace(weight, coding=coding, zero=0, scales=scales, offsets=offsets))
    return widened
