"""Checks a model against a worker's settings from config.json alone, before any weight is read."""

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.part_specs import LatentSpec
from baton.model.shards import Shard
from baton.model.spec import ModelSpec
from baton.settings import Settings


def shard_of(settings: Settings, rank: int = 0, member: int = 0) -> Shard:
    sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
    return Shard(rank, *sizes, member, settings.num_members)


def check_model(settings: Settings, checkpoint: Checkpoint) -> ModelSpec:
    spec = read_config(checkpoint)
    shard_of(settings).check(spec)
    if settings.enable_expert_parallel:
        shard_of(settings).check_experts(spec)
    if (settings.max_model_len or 0) > spec.max_positions:
        raise SetupError(
            f"max_model_len ({settings.max_model_len:,}) exceeds the model's "
            f"{spec.max_positions:,} positions."
        )
    if settings.quantization and checkpoint.is_quantized:
        raise SetupError(
            f"{checkpoint.name} is quantized already, so leave --quantization out, or serve a "
            "16-bit checkpoint."
        )
    _check_kv_dtype(settings, checkpoint, spec)
    return spec


def check_draft(settings: Settings, target: Checkpoint) -> tuple[Checkpoint, ModelSpec] | None:
    if (name := settings.speculative_model) is None:
        return None
    draft = Checkpoint.find(name)
    # A GGUF file gives only its ordinary tokens, so one vocabulary may be a part of the other.
    fewer, more = sorted((_read_vocabulary(target), _read_vocabulary(draft)), key=len)
    if not fewer <= more:
        raise SetupError(f"{name} cannot draft for {target.name}: their vocabularies differ.")
    spec = read_config(draft)
    if spec.cache("float32").state_bytes and not read_config(target).cache("float32").state_bytes:
        raise SetupError(f"{name} cannot draft for {target.name}, which has no recurrent layers.")
    _check_kv_dtype(settings, draft, spec)
    return draft, spec


def _check_kv_dtype(settings: Settings, checkpoint: Checkpoint, spec: ModelSpec) -> None:
    if settings.kv_cache_dtype == "int8" and any(isinstance(m, LatentSpec) for m in spec.mixers):
        raise SetupError(
            f"{checkpoint.name} has latent attention, which does not support --kv-cache-dtype int8."
        )


def _read_vocabulary(checkpoint: Checkpoint) -> set[tuple[str, int]]:
    vocabulary = checkpoint.read_json("tokenizer.json").get("model", {}).get("vocab") or {}
    if isinstance(vocabulary, list):  # A unigram model lists each token with its score.
        return {(token, id) for id, (token, _) in enumerate(vocabulary)}
    return set(vocabulary.items())
