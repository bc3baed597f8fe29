"""Which part of a model a rank holds."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from baton.errors import SetupError
from baton.model.config import ModelConfig


@dataclass(frozen=True)
class Shard:
    """Ranks count through a stage's tensor shards, then through the stages.

    Rank 0 also has the embedding and the head, so that a step begins and ends with the engine.
    """

    rank: int = 0
    tensor_size: int = 1
    num_stages: int = 1

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.num_stages

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def tensor_index(self) -> int:
        return self.rank % self.tensor_size

    def __str__(self) -> str:
        return f"rank {self.rank} (stage {self.stage}, tensor shard {self.tensor_index})"

    def check(self, config: ModelConfig) -> None:
        """Refuse sizes that do not divide the model."""
        kv_heads, width = config.num_kv_heads, config.intermediate_size
        for flag, size, whole, parts in (
            (
                "--tensor-parallel-size",
                self.tensor_size,
                math.gcd(kv_heads, width),
                f"{kv_heads} KV heads and MLP width of {width:,}",
            ),
            ("--pipeline-parallel-size", self.num_stages, config.num_layers, None),
        ):
            if whole % size:
                sizes = ", ".join(str(n) for n in range(1, whole + 1) if whole % n == 0)
                parts = parts or f"{whole} layers"
                raise SetupError(f"{flag} {size} does not divide the model's {parts}; {sizes} do.")

    def layers(self, config: ModelConfig) -> range:
        count = config.num_layers // self.num_stages
        return range(self.stage * count, (self.stage + 1) * count)

    def narrow(self, config: ModelConfig) -> ModelConfig:
        """The shape of this rank's layers."""
        return replace(
            config,
            intermediate_size=config.intermediate_size // self.tensor_size,
            num_heads=config.num_heads // self.tensor_size,
            num_kv_heads=config.num_kv_heads // self.tensor_size,
            windows=tuple(config.windows[index] for index in self.layers(config)),
        )

    def count_parameters(self, config: ModelConfig, num_in_all: int) -> int:
        """Rank 0's."""
        in_layers = sum(outputs * inputs for outputs, inputs in config.projections().values())
        return num_in_all - in_layers + in_layers // self.num_ranks

    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(self.tensor_size, dim)[self.tensor_index]


WHOLE = Shard()
