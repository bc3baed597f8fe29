"""Checks a model against a worker's settings from config.json alone, before any weight is read."""

import logging
from dataclasses import replace
from pathlib import Path

from baton.errors import SetupError
from baton.model.builders.drafters import is_eagle3
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config, read_eagle3
from baton.model.part_specs import CompressedSpec, LatentSpec, RecurrentSpec
from baton.model.shards import Shard
from baton.model.spec import DrafterSpec, ModelSpec
from baton.settings import Settings

log = logging.getLogger(__name__)


def for_prefill(settings: Settings) -> Settings:
    """A prefill worker loads no draft model. If it becomes a decode worker, it drafts n-grams."""
    if has_trained_drafter(settings):
        return settings
    ngrams = {"speculative_method": "ngram", "speculative_model": None}
    return settings.model_copy(update=ngrams | {"speculative_tokens": settings.max_drafts})


def shard_of(settings: Settings, rank: int = 0, member: int = 0) -> Shard:
    sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
    return Shard(rank, *sizes, member, settings.num_members)


def check_model(settings: Settings, checkpoint: Checkpoint) -> ModelSpec:
    """The model, with any trained drafter that the settings ask for."""
    spec = read_config(checkpoint)
    spec = replace(spec, drafter=_find_drafter(settings, checkpoint, spec))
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


def check_deterministic(spec: ModelSpec) -> None:
    """Refuse the layers whose GPU kernels depend on the chunks in which their tokens come."""
    for mixer in spec.mixers:
        is_sparse = isinstance(mixer, CompressedSpec) or (
            isinstance(mixer, LatentSpec) and mixer.is_sparse
        )
        if is_sparse or isinstance(mixer, RecurrentSpec):
            kind = "sparse attention" if is_sparse else "recurrent layers"
            raise SetupError(
                f"On a GPU, --deterministic does not support a model with {kind}. Leave the flag "
                "out, or use --device cpu."
            )


def check_draft(settings: Settings, target: Checkpoint) -> tuple[Checkpoint, ModelSpec] | None:
    """A draft model is a whole model of its own, unlike a trained drafter."""
    if (name := settings.speculative_model) is None or find_method(settings) != "draft_model":
        return None
    draft = Checkpoint.find(name)
    # A GGUF file gives only its ordinary tokens, so one vocabulary may be a part of the other.
    fewer, more = sorted((_read_vocabulary(target), _read_vocabulary(draft)), key=len)
    if not fewer <= more:
        raise SetupError(f"{name} cannot draft for {target.name}: their vocabularies differ.")
    spec, whole = read_config(draft), read_config(target)
    if whole.fit_block_size(settings.block_size) % (unit := spec.fit_block_size(1)):
        raise SetupError(f"{name} can draft only if --block-size is a multiple of {unit}.")
    if spec.cache("float32").state_bytes and not whole.cache("float32").state_bytes:
        raise SetupError(f"{name} cannot draft for {target.name}, which has no recurrent layers.")
    _check_kv_dtype(settings, draft, spec)
    return draft, spec


def find_method(settings: Settings) -> str:
    """How drafts are made. By default, that follows from what `speculative_model` is."""
    method, name = settings.speculative_method, settings.speculative_model
    if method == "auto":
        if name is None:
            return "ngram"
        if ":" in name and not Path(name).exists():  # Finding REPO:QUANT would download it whole.
            return "draft_model"
        config = Checkpoint.find(name).read_json("config.json")
        return "eagle3" if is_eagle3(config) else "draft_model"
    if (name is None) != (method in ("ngram", "mtp")):
        verb = "takes no" if name else "needs a"
        raise SetupError(f"--speculative-method {method} {verb} --speculative-model.")
    return method


def has_trained_drafter(settings: Settings) -> bool:
    """A prefill worker runs a trained drafter, but never needs the files of a draft model."""
    try:
        return find_method(settings) in ("mtp", "eagle3")
    except SetupError as error:
        if settings.speculative_method == "auto":
            log.warning(f"Prefill cannot read --speculative-model, and runs no drafter: {error}")
        return settings.speculative_method in ("mtp", "eagle3")


def _find_drafter(
    settings: Settings, checkpoint: Checkpoint, spec: ModelSpec
) -> DrafterSpec | None:
    method = find_method(settings)
    if method == "eagle3":
        return read_eagle3(Checkpoint.find(settings.speculative_model or ""), spec)
    if method == "mtp" and (checkpoint.gguf or not spec.mtp):
        raise SetupError(
            f"Cannot use --speculative-method mtp with {checkpoint.name}. Baton reads that layer "
            "from the safetensors of DeepSeek-V3, GLM, Qwen3-Next and Qwen3.5."
        )
    return spec.mtp if method == "mtp" else None


def _check_kv_dtype(settings: Settings, checkpoint: Checkpoint, spec: ModelSpec) -> None:
    has_latents = any(isinstance(mixer, LatentSpec | CompressedSpec) for mixer in spec.mixers)
    if settings.kv_cache_dtype == "int8" and has_latents:
        raise SetupError(
            f"{checkpoint.name} has latent attention, which does not support --kv-cache-dtype int8."
        )


def _read_vocabulary(checkpoint: Checkpoint) -> set[tuple[str, int]]:
    vocabulary = checkpoint.read_json("tokenizer.json").get("model", {}).get("vocab") or {}
    if isinstance(vocabulary, list):  # A unigram model lists each token with its score.
        return {(token, id) for id, (token, _) in enumerate(vocabulary)}
    return set(vocabulary.items())
