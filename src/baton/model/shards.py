"""Which part of a model a rank holds."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from baton.cache_spec import CacheSpec
from baton.errors import SetupError
from baton.model.part_specs import AttentionSpec, ExpertsSpec, LatentSpec, MixerSpec
from baton.model.spec import ModelSpec, layer_of

if TYPE_CHECKING:  # The launcher checks a layout without importing torch.
    from torch import Tensor

    from baton.kernels.weight import Weight


@dataclass(frozen=True)
class Shard:
    """One rank's place: rank = pipeline stage * tensor_size + tensor shard.

    Rank 0 also has the embedding and the head, so that a step begins and ends with the engine.
    With expert parallelism, the rank's worker is a member of a group, and has only some experts.
    """

    rank: int = 0
    tensor_size: int = 1
    num_stages: int = 1
    member: int = 0
    num_members: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.num_stages

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_index(self) -> int:
        return self.rank % self.tensor_size

    @property
    def all_ranks(self) -> list["Shard"]:
        return [replace(self, rank=rank) for rank in range(self.num_ranks)]

    def __str__(self) -> str:
        return f"rank {self.rank} (stage {self.stage}, tensor shard {self.tensor_index})"

    def check(self, spec: ModelSpec) -> None:
        """Refuse sizes that do not divide the model."""
        heads = math.gcd(*(mixer.divisible for mixer in spec.mixers))
        parts = (part for layer in spec.all_layers for part in layer.parts)
        widths = sorted({p.divisible for p in parts if not isinstance(p, MixerSpec)} - {0})
        listed = " and ".join(f"{width:,}" for width in widths)
        kind = "KV heads" if spec.has_only_attention else "groups of heads"
        for flag, size, whole, what in (
            (
                "--tensor-parallel-size",
                self.tensor_size,
                math.gcd(heads, *widths),
                f"{heads} {kind} and MLP width of {listed}",
            ),
            ("--pipeline-parallel-size", self.num_stages, len(spec.layers), None),
        ):
            if whole % size:
                sizes = ", ".join(str(n) for n in range(1, whole + 1) if whole % n == 0)
                what = what or f"{whole} layers"
                raise SetupError(f"{flag} {size} does not divide the model's {what}; {sizes} do.")
        for shard in self.all_ranks[:: self.tensor_size] if self.num_stages > 1 else ():
            if problem := shard._find_obstacle(spec):
                raise SetupError(
                    f"--pipeline-parallel-size {self.num_stages} is too large: {problem}."
                )

    def check_experts(self, spec: ModelSpec) -> None:
        """Refuse expert parallelism where it cannot work."""
        parts = (part for layer in spec.layers for part in layer.parts)
        count = next((part.num_experts for part in parts if isinstance(part, ExpertsSpec)), 0)
        if not count:
            raise SetupError(
                "--enable-expert-parallel needs a mixture of experts, not a dense model."
            )
        if self.num_members > count:
            raise SetupError(
                f"--data-parallel-size {self.num_members} exceeds the model's {count} experts."
            )
        if self.num_members > 1 and self.num_stages > 1:
            raise SetupError(
                "--enable-expert-parallel does not work with --pipeline-parallel-size."
            )

    def _find_obstacle(self, spec: ModelSpec) -> str | None:
        """Why this stage cannot run apart from the others."""
        layers = self.layers(spec)
        mixers = [mixer for index in layers if (mixer := spec.all_layers[index].mixer)]
        sources = (mixer.kv_layer for mixer in mixers if isinstance(mixer, AttentionSpec))
        if spec.drafter:
            return f"a drafter of the kind {spec.drafter.method} needs all layers in one stage"
        if spec.layer_inputs:
            return "each layer of this model needs the embedding"
        if any(source is not None and source not in layers for source in sources):
            return f"stage {self.stage} would need the KV of an earlier stage"
        if (
            mixers
            and isinstance(first := mixers[0], LatentSpec)
            and first.is_sparse
            and not first.indexer
        ):
            return f"stage {self.stage} would need the indexer of an earlier stage"
        return None if mixers else f"stage {self.stage} would have only MLPs"

    def layers(self, spec: ModelSpec) -> range:
        """This stage's layers, including that of a trained drafter."""
        count = len(spec.all_layers) // self.num_stages
        return range(self.stage * count, (self.stage + 1) * count)

    def cache(self, spec: ModelSpec, dtype: str) -> CacheSpec:
        return spec.cache(dtype).narrow(self.layers(spec), self.tensor_size)

    def count_bytes(self, spec: ModelSpec, sizes: dict[str, int]) -> int:
        """About the most that any one rank holds, given the bytes of each tensor."""
        by_layer = Counter[int | None]()
        for name, size in sizes.items():
            by_layer[layer_of(name)] += size // (self.num_members if ".experts." in name else 1)
        largest = max(sum(by_layer[i] for i in shard.layers(spec)) for shard in self.all_ranks)
        return by_layer[None] + largest // self.tensor_size

    def experts_of(self, member: int, count: int) -> slice:
        """The experts that a member holds, out of `count`."""
        return slice(count * member // self.num_members, count * (member + 1) // self.num_members)

    def part_of(self, length: int, start: int = 0) -> slice:
        """This tensor shard's part of a range."""
        size = length // self.tensor_size
        return slice(start + self.tensor_index * size, start + (self.tensor_index + 1) * size)

    def cut_inputs(self, weight: "Weight") -> "Weight":
        own = self.part_of(weight.num_inputs)
        return weight if self.tensor_size == 1 else weight.select_inputs(own.start, own.stop)

    def cut(self, tensor: "Tensor", dim: int) -> "Tensor":
        return tensor.chunk(self.tensor_size, dim)[self.tensor_index]


WHOLE = Shard()
