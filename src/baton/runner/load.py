"""Builds a runner from settings and a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Protocol

import torch
from msgspec import structs

from baton.errors import SetupError
from baton.host import ALONE, Neighbours
from baton.kernels.interface import Backend
from baton.kernels.select import select_kernels
from baton.model.checkpoint import Checkpoint
from baton.model.decoder import Decoder
from baton.model.parts.loader import TensorSource
from baton.model.shards import WHOLE, Shard
from baton.model.spec import ModelSpec
from baton.model.weights import Weights
from baton.runner.gpu_memory import explain_out_of_memory, measure_peak
from baton.runner.gpus import count_gpus
from baton.runner.preflight import check_deterministic, check_draft, check_model, shard_of
from baton.runner.ranks.group import Group
from baton.runner.runner import Runner
from baton.runner.sizing import count_threads, fit_limits
from baton.settings import Settings
from baton.system import return_free_memory

log = logging.getLogger(__name__)


class WeightSource(TensorSource, Protocol):
    """What `start_runner` uses of `Weights`."""

    dtype: torch.dtype

    def count_bytes(self, dtype: torch.dtype, *, packs_codes: bool) -> dict[str, int]: ...


def load_runner(
    settings: Settings,
    checkpoint: Checkpoint,
    on_progress: Callable[[float], None] = lambda fraction: None,
    group: Group | None = None,
    neighbours: Neighbours = ALONE,
) -> tuple[Runner, dict[str, str]]:
    """A runner that is ready for steps, and the fingerprint of the KV that it computes.

    Call this on the thread that will run the steps.
    """
    device = find_device(settings.device)
    spec, found = check_model(settings, checkpoint), check_draft(settings, checkpoint)
    if settings.deterministic and "cuda" in (device.type, settings.kernels):
        check_deterministic(spec)
    is_tied = spec.tied_embeddings
    spec, weights = open_model(settings, checkpoint, spec, on_progress)
    if is_tied and not spec.tied_embeddings:
        log.warning(
            f"{checkpoint.name} sets tie_word_embeddings, but has an lm_head.weight that differs "
            "from its embedding. Baton uses that head, as transformers does."
        )
    draft = open_model(settings, *found) if found else None
    if group:
        group.start(settings.model_copy(update={"device": str(device)}), neighbours.member)
    runner = start_runner(settings, spec, weights, device, draft, group, neighbours)
    if draft:
        draft[1].close()
    weights.digests |= group.digests if group else {}
    return_free_memory()  # Decoding the tensors leaves hundreds of megabytes in the heap.
    dtype = _name(_weight_dtype(settings, weights, device))
    fingerprint = weights.fingerprint | {"weights": weights.close(), "dtype": dtype}
    fingerprint["deterministic"] = "on" if settings.deterministic else "off"
    if settings.deterministic:  # Other kernels, or another card, would give other bits.
        fingerprint["kernels"] = runner.decoder.kernels.name
    return runner, fingerprint | spec.fingerprint | runner.cache_spec.fingerprint


def start_runner(
    settings: Settings,
    spec: ModelSpec,
    weights: WeightSource,
    device: torch.device,
    draft: tuple[ModelSpec, WeightSource] | None = None,
    group: Group | None = None,
    neighbours: Neighbours = ALONE,
) -> Runner:
    on_cpu = device.type == "cpu"
    dtype = _weight_dtype(settings, weights, device)
    kv_dtype = _name(_choose(settings.kv_cache_dtype, torch.float16 if on_cpu else dtype))
    with explain_out_of_memory(device):
        kernels = _select_kernels(settings, device, dtype, neighbours)
        held_dtype = kernels.dtype if kernels.name == "reference" else dtype
        shard = shard_of(settings, member=neighbours.member)
        count = methodcaller("count_bytes", held_dtype, packs_codes=kernels.packs_codes)
        model_bytes = shard.count_bytes(spec, count(weights))
        draft_bytes = sum(count(draft[1]).values()) if draft else 0
        fit = partial(fit_limits, settings, spec, device, kv_dtype, draft=draft and draft[0])
        limits = fit(model_bytes // neighbours.num_sharing_weights + draft_bytes)
        if not (decoder := _map_decoder(settings, spec, kernels, weights, dtype, shard)):
            limits = fit(model_bytes + draft_bytes)  # Private weights count in full.
            decoder = Decoder(spec, kernels, weights, dtype, shard)
        draft_decoder = draft and _load_decoder(settings, draft[0], kernels, draft[1], dtype, WHOLE)
        if group:
            group.connect(kernels)
        if not on_cpu:
            peak_bytes = measure_peak(decoder, limits, kv_dtype, draft_decoder, group)
            limits = fit(model_bytes + draft_bytes, peak_bytes - model_bytes - draft_bytes)
        limits = structs.replace(limits, num_sharing=kernels.num_sharing)
        runner = Runner(decoder, limits, kv_dtype, draft_decoder=draft_decoder, group=group)
        if not on_cpu:
            runner.warm_up()
    if settings.max_model_len is None and limits.max_model_len < spec.max_positions:
        log.warning(
            f"max_model_len is lowered from {spec.max_positions:,} to {limits.max_model_len:,}, "
            "which is what the KV pool holds. Raise --kv-cache-memory for more."
        )
    return runner


def load_shard(
    settings: Settings, spec: ModelSpec, weights: Weights, device: torch.device, shard: Shard
) -> Decoder:
    """Load the share of a rank other than rank 0, which has no runner."""
    dtype = _weight_dtype(settings, weights, device)
    kernels = _select_kernels(settings, device, dtype, ALONE)
    return _load_decoder(settings, spec, kernels, weights, dtype, shard)


def find_device(name: str) -> torch.device:
    num_gpus = 0 if name == "cpu" else count_gpus(required=name != "auto")
    if name == "cpu" or (name == "auto" and not num_gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        raise SetupError(f"There is no device {name}: torch sees {num_gpus} GPUs.")
    return torch.device("cuda", index)


def _select_kernels(
    settings: Settings, device: torch.device, dtype: torch.dtype, neighbours: Neighbours
) -> Backend:
    cores, num_threads = neighbours.cores, count_threads(settings)
    return select_kernels(
        settings.kernels, device, dtype, num_threads, cores, settings.deterministic
    )


def _load_decoder(
    settings: Settings,
    spec: ModelSpec,
    kernels: Backend,
    weights: WeightSource,
    dtype: torch.dtype,
    shard: Shard,
) -> Decoder:
    mapped = _map_decoder(settings, spec, kernels, weights, dtype, shard)
    return mapped or Decoder(spec, kernels, weights, dtype, shard)


def _map_decoder(
    settings: Settings,
    spec: ModelSpec,
    kernels: Backend,
    weights: WeightSource,
    dtype: torch.dtype,
    shard: Shard,
) -> Decoder | None:
    """A decoder on the machine's one copy of the weights. Only the C kernels can use that."""
    if not (
        kernels.can_map_weights and settings.weight_cache_size and isinstance(weights, Weights)
    ):
        return None
    from baton.runner.shared_weights import load_shared  # It needs the C extension.

    return load_shared(settings, spec, kernels, weights, dtype, shard)


def open_model(
    settings: Settings,
    checkpoint: Checkpoint,
    spec: ModelSpec,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> tuple[ModelSpec, Weights]:
    """Open the weights, and untie the head if it differs. Only rank 0 holds the head."""
    weights = Weights(
        checkpoint, spec, None if checkpoint.is_quantized else settings.quantization, on_progress
    )
    if spec.tied_embeddings and not weights.tie_head():
        spec = replace(spec, tied_embeddings=False)
    return spec, weights


def _weight_dtype(settings: Settings, weights: WeightSource, device: torch.device) -> torch.dtype:
    too_wide = weights.dtype.itemsize > 2 and device.type != "cpu"
    return _choose(settings.dtype, torch.bfloat16 if too_wide else weights.dtype)


def _choose(name: str, default: torch.dtype) -> torch.dtype:
    return default if name == "auto" else getattr(torch, name)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
