"""What a model keeps for each token of a sequence.

The size of the pool, its memory, the bytes of a handoff, the host tier, each rank's share and the
fingerprint all derive from one `CacheSpec`, which the model provides.

Layers that keep the same things for the same time form a *group*. Each thing is a *plane*, such as
the keys or the values. The bytes of a range of tokens are the planes of each group in turn, each as
[layer, token, element]. They do not depend on the block size or on the sharding.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, TypeVar

_Bytes = TypeVar("_Bytes", bound=Any)  # a flat array or tensor of uint8

_ITEM_SIZES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True)
class Plane:
    name: str
    shape: tuple[int, ...]  # for one token in one layer
    dtype: str
    is_sharded: bool = True  # Tensor shards divide its first axis. Otherwise each has all of it.

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_SIZES[self.dtype]

    def narrow(self, tensor_size: int) -> "Plane":
        if not self.is_sharded:
            return self
        return replace(self, shape=(self.shape[0] // tensor_size, *self.shape[1:]))


@dataclass(frozen=True)
class CacheGroup:
    planes: tuple[Plane, ...]
    window: int | None  # Its layers read only this many of the newest tokens; None for all.
    layers: tuple[int, ...]  # in rising order


@dataclass(frozen=True)
class CacheSpec:
    groups: tuple[CacheGroup, ...]

    @classmethod
    def merge(cls, groups: list[CacheGroup]) -> "CacheSpec":
        """Join the groups that differ only in their layers."""
        layers: dict[CacheGroup, tuple[int, ...]] = {}
        for group in groups:
            kind = replace(group, layers=())
            layers[kind] = layers.get(kind, ()) + group.layers
        return cls(tuple(replace(kind, layers=own) for kind, own in layers.items()))

    @property
    def planes(self) -> list[tuple[CacheGroup, Plane]]:
        """In the order of their bytes."""
        return [(group, plane) for group in self.groups for plane in group.planes]

    @property
    def bytes_per_token(self) -> int:
        return sum(len(group.layers) * plane.num_bytes for group, plane in self.planes)

    @property
    def fingerprint(self) -> dict[str, str]:
        """Two workers can exchange KV only if these are equal."""
        layout = (f"{len(g.layers)} x {p.name} {list(p.shape)}" for g, p in self.planes)
        dtypes = dict.fromkeys(plane.dtype for _, plane in self.planes)
        return {"KV layout": ", ".join(layout), "KV dtype": ", ".join(dtypes)}

    def narrow(self, layers: Container[int], tensor_size: int) -> "CacheSpec":
        """The share of a rank that has these layers, and one of so many tensor shards."""
        groups = (
            CacheGroup(
                tuple(plane.narrow(tensor_size) for plane in group.planes),
                group.window,
                tuple(layer for layer in group.layers if layer in layers),
            )
            for group in self.groups
        )
        return CacheSpec(tuple(group for group in groups if group.layers))

    def locate(self, layer: int) -> tuple[int, int]:
        """The index of the layer's group, and the layer's index within that group."""
        index = next(i for i, group in enumerate(self.groups) if layer in group.layers)
        return index, self.groups[index].layers.index(layer)

    def split(self, payload: _Bytes) -> list[_Bytes]:
        """A view of each plane in the bytes of a range of tokens, as [layer, token, byte]."""
        num_tokens, views = len(payload) // self.bytes_per_token, []
        for group, plane in self.planes:
            shape = (len(group.layers), num_tokens, plane.num_bytes)
            views.append(payload[: math.prod(shape)].reshape(shape))
            payload = payload[math.prod(shape) :]
        return views


def key_value_planes(num_kv_heads: int, head_dim: int, dtype: str) -> tuple[Plane, ...]:
    """What ordinary attention keeps.

    In int8, each head of each token has its own scale. A scale for a whole block would depend on
    the chunks in which its tokens came.
    """
    planes = [Plane(name, (num_kv_heads, head_dim), dtype) for name in ("keys", "values")]
    if dtype == "int8":
        planes += [Plane(f"{name} scales", (num_kv_heads,), "float32") for name in ("key", "value")]
    return tuple(planes)
