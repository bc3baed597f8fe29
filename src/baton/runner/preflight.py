"""Checks a model against a worker's settings from config.json alone, before any weight is read."""

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.shards import Shard
from baton.model.spec import ModelSpec
from baton.settings import Settings


def shard_of(settings: Settings, rank: int = 0) -> Shard:
    return Shard(rank, settings.tensor_parallel_size, settings.pipeline_parallel_size)


def check_model(settings: Settings, checkpoint: Checkpoint) -> ModelSpec:
    spec = read_config(checkpoint)
    shard_of(settings).check(spec)
    if (settings.max_model_len or 0) > spec.max_positions:
        raise SetupError(
            f"max_model_len ({settings.max_model_len:,}) exceeds the model's "
            f"{spec.max_positions:,} positions."
        )
    return spec


def check_draft(settings: Settings, target: Checkpoint) -> tuple[Checkpoint, ModelSpec] | None:
    if (name := settings.speculative_model) is None:
        return None
    draft = Checkpoint.find(name)
    ours, theirs = (c.read_json("tokenizer.json").get("model", {}) for c in (target, draft))
    if ours and theirs and ours.get("vocab") != theirs.get("vocab"):
        raise SetupError(f"{name} cannot draft for {target.name}: their vocabularies differ.")
    return draft, read_config(draft)
