"""What a model keeps of a sequence, and where that lies in the blocks of a pool.

The pool's size and layout, the bytes of a handoff, each rank's share and the fingerprint all derive
from one `CacheSpec`, which the model provides.

A *plane* is one thing that a layer keeps, such as its keys. A *group* is layers with the same
planes and the same window. All blocks of a pool have one size, so that any block can hold anything:

- A group that keeps planes for each token has a block table. A block of that table holds a *page*
  for each of the group's layers. Layers are divided into groups that fill a block about equally.
  For example, 5 layers of full attention and 29 with a window make one group of 5, and six more of
  5 or 4. Groups with the same window share a table if they fit in one block together.
- Recurrent state is kept for the sequence as a whole. It is one run of bytes, with the planes of
  each layer in turn, and fills as many blocks as it needs.
"""

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import lru_cache

_ITEM_SIZES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
_TYPICAL_LENGTH = 8192  # Groups are chosen to waste little memory on a sequence of this length.
_COST_OF_A_TABLE = 0.02  # Each table adds work to a step, which counts as this share of the memory.
_MOST_SHARED_TABLES = 16


@dataclass(frozen=True)
class Plane:
    name: str
    shape: tuple[int, ...]  # in one layer, for one token or for the recurrent state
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
    table: int | None = 0  # the index of its block table; None for recurrent state

    @property
    def layer_bytes(self) -> int:
        return sum(plane.num_bytes for plane in self.planes)

    @property
    def num_bytes(self) -> int:
        return len(self.layers) * self.layer_bytes


@dataclass(frozen=True)
class CacheSpec:
    groups: tuple[CacheGroup, ...]  # those of full attention, those with a window, those of state

    @classmethod
    @lru_cache(16)  # It tries many divisions, and a worker asks several times as it starts.
    def arrange(cls, layers: tuple[CacheGroup, ...]) -> "CacheSpec":
        """Form the groups and their tables, given a group for each single layer."""
        alike: dict[CacheGroup, tuple[int, ...]] = {}
        for layer in layers:
            kind = replace(layer, layers=())
            alike[kind] = alike.get(kind, ()) + layer.layers
        kinds = [replace(kind, layers=own) for kind, own in alike.items()]
        paged = sorted((k for k in kinds if k.table is not None), key=lambda k: k.window or 0)
        sizes = {_weigh(k) * count for k in paged for count in range(1, len(k.layers) + 1)}
        for window in {kind.window for kind in paged}:
            total = sum(_weigh(k) * len(k.layers) for k in paged if k.window == window)
            sizes |= {math.ceil(total / count) for count in range(1, _MOST_SHARED_TABLES + 1)}
        choices = (_divide(paged, size) for size in sorted(sizes))
        groups = min(choices, key=_rate, default=[])
        return cls((*groups, *(kind for kind in kinds if kind.table is None)))

    @property
    def paged(self) -> list[CacheGroup]:
        return [group for group in self.groups if group.table is not None]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each table. Only the whole model's spec is sure to have all tables."""
        return tuple({group.table: group.window for group in self.paged}.values())

    @property
    def bytes_per_token(self) -> int:
        """In all layers together, while the token is within every window."""
        return sum(group.num_bytes for group in self.paged)

    @property
    def state_bytes(self) -> int:
        return sum(group.num_bytes for group in self.groups if group.table is None)

    @property
    def is_replicated(self) -> bool:
        """Whether all tensor shards keep the same bytes."""
        return not any(plane.is_sharded for group in self.groups for plane in group.planes)

    @property
    def fingerprint(self) -> dict[str, str]:
        """Two workers can exchange KV only if these are equal."""
        planes = [(len(group.layers), plane) for group in self.groups for plane in group.planes]
        layout = dict.fromkeys(f"{count} x {p.name} {list(p.shape)}" for count, p in planes)
        dtypes = dict.fromkeys(plane.dtype for _, plane in planes)
        return {"KV layout": ", ".join(layout), "KV dtype": ", ".join(dtypes)}

    def block_bytes(self, block_size: int, state_blocks: int = 0) -> int:
        """A block holds the pages of any one table, or its share of the recurrent state."""
        ends = (self.offset_of(group) + group.num_bytes for group in self.paged)
        for_state = 4 * math.ceil(self.state_bytes / 4 / state_blocks) if state_blocks else 0
        return max(block_size * max(ends, default=0), for_state)

    def count_state_blocks(self, block_size: int) -> int:
        """All ranks use the whole model's count, since they share their block numbers."""
        return math.ceil(self.state_bytes / self.block_bytes(block_size))

    def offset_of(self, group: CacheGroup) -> int:
        """The bytes before a group: in the state, or for each token of a block."""
        before = self.groups[: self.groups.index(group)]
        return sum(other.num_bytes for other in before if other.table == group.table)

    def narrow(self, layers: Container[int], tensor_size: int) -> "CacheSpec":
        """The share of a rank that has these layers, and one of so many tensor shards."""
        groups = (
            replace(
                group,
                planes=tuple(plane.narrow(tensor_size) for plane in group.planes),
                layers=tuple(layer for layer in group.layers if layer in layers),
            )
            for group in self.groups
        )
        return CacheSpec(tuple(group for group in groups if group.layers))

    def in_first_table(self) -> "CacheSpec":
        """The spec of a draft model, which uses the block numbers of its target's first table."""
        return CacheSpec(tuple(replace(group, table=group.table and 0) for group in self.groups))

    def locate(self, layer: int, plane: str | None = None) -> tuple[int, int]:
        """The index of the layer's group, and the layer's index within that group.

        A layer of sparse attention is in several groups, which their one plane tells apart.
        """
        own = ((i, group) for i, group in enumerate(self.groups) if layer in group.layers)
        index = next(i for i, group in own if plane in (None, group.planes[0].name))
        return index, self.groups[index].layers.index(layer)

    def locate_state(self, layer: int) -> int:
        """The byte of the recurrent state at which the layer's planes begin."""
        index, place = self.locate(layer)
        return self.offset_of(self.groups[index]) + place * self.groups[index].layer_bytes


def key_value_planes(num_kv_heads: int, head_dim: int, dtype: str) -> tuple[Plane, ...]:
    """What ordinary attention keeps.

    In int8, each head of each token has its own scale. A scale for a whole block would depend on
    the chunks in which its tokens came.
    """
    planes = [Plane(name, (num_kv_heads, head_dim), dtype) for name in ("keys", "values")]
    if dtype == "int8":
        planes += [Plane(f"{name} scales", (num_kv_heads,), "float32") for name in ("key", "value")]
    return tuple(planes)


def latent_planes(width: int, dtype: str) -> tuple[Plane, ...]:
    """What latent attention keeps: one vector, which serves all heads as their key and value."""
    return (Plane("latent", (1, width), dtype, is_sharded=False),)


def entry_group(
    name: str, width: int, dtype: str, layer: int, window: int | None = None, ratio: int = 1
) -> CacheGroup:
    """What sparse attention keeps: a vector for each `ratio` tokens, spread over their slots."""
    plane = Plane(name, (1, math.ceil(width / ratio)), dtype, is_sharded=False)
    return CacheGroup((plane,), window, (layer,))


def _weigh(group: CacheGroup) -> int:
    """The size of one layer, in a unit that gives the same groups for every dtype."""
    return sum(math.prod(p.shape) for p in group.planes if not p.name.endswith("scales"))


def _divide(kinds: list[CacheGroup], size: int) -> list[CacheGroup]:
    """Groups of at most this size.

    Their layers interleave, so each pipeline stage has some of each.
    """
    groups: list[CacheGroup] = []
    tables: list[tuple[int | None, int]] = []  # the window of each, and the room that it has left
    for kind in kinds:
        count = math.ceil(len(kind.layers) / max(1, size // _weigh(kind)))
        for layers in (kind.layers[first::count] for first in range(count)):
            need = len(layers) * _weigh(kind)
            fitting = (i for i, (w, room) in enumerate(tables) if w == kind.window and room >= need)
            if (table := next(fitting, len(tables))) == len(tables):
                tables.append((kind.window, size))
            tables[table] = kind.window, tables[table][1] - need
            groups.append(replace(kind, layers=layers, table=table))
    return groups


def _rate(groups: list[CacheGroup]) -> float:
    """The cost of these groups; lower is better."""
    windows, loads = CacheSpec(tuple(groups)).windows, Counter[int | None]()
    for group in groups:
        loads[group.table] += len(group.layers) * _weigh(group)
    num_slots = sum(min(window or _TYPICAL_LENGTH, _TYPICAL_LENGTH) for window in windows)
    return max(loads.values()) * num_slots * (1 + _COST_OF_A_TABLE * len(windows))
