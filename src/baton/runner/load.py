"""Builds a runner from settings and a checkpoint."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels import select_kernels
from baton.model.checkpoint import Checkpoint
from baton.model.config import ModelConfig, read_config
from baton.model.decoder import Decoder
from baton.model.weights import Weights
from baton.runner.gpu_memory import explain_out_of_memory, measure_peak
from baton.runner.runner import Runner
from baton.runner.sizing import count_threads, fit_limits
from baton.settings import Settings

log = logging.getLogger(__name__)


class WeightSource(Protocol):
    """What `start_runner` uses of `Weights`."""

    dtype: torch.dtype
    num_parameters: int

    def take(self, name: str, *shape: int) -> Tensor: ...


def load_runner(
    settings: Settings,
    checkpoint: Checkpoint,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> tuple[Runner, dict[str, str]]:
    """A runner that is ready for steps, and the fingerprint of the KV that it computes.

    Call this on the thread that will run the steps.
    """
    config = read_config(checkpoint)
    device = find_device(settings.device)
    weights = Weights(checkpoint.weight_files(), on_progress)
    runner = start_runner(settings, config, weights, device)
    fingerprint = {
        "weights": weights.close(),
        "positions": config.positions,
        "heads": f"{config.num_heads}/{config.num_kv_heads} x {config.head_dim}",
        "norm epsilon": str(config.norm_eps),
        "dtype": str(_weight_dtype(settings, weights, device)).removeprefix("torch."),
        "KV dtype": str(runner.pool.cache.keys.dtype).removeprefix("torch."),
    }
    return runner, fingerprint


def start_runner(
    settings: Settings, config: ModelConfig, weights: WeightSource, device: torch.device
) -> Runner:
    on_cpu = device.type == "cpu"
    dtype = _weight_dtype(settings, weights, device)
    kv_dtype = _choose(settings.kv_cache_dtype, torch.float16 if on_cpu else dtype)
    with explain_out_of_memory(device):
        kernels = select_kernels(settings.kernels, device, dtype, count_threads(settings))
        held_dtype = kernels.dtype if kernels.name == "reference" else dtype
        weight_bytes = weights.num_parameters * held_dtype.itemsize
        limits = fit_limits(settings, config, device, kv_dtype, weight_bytes)
        decoder = Decoder(config, kernels, weights.take, dtype)
        if not on_cpu:
            working_bytes = measure_peak(decoder, limits, kv_dtype) - weight_bytes
            limits = fit_limits(settings, config, device, kv_dtype, weight_bytes, working_bytes)
        runner = Runner(decoder, limits, kv_dtype)
        if not on_cpu:
            runner.warm_up()
    if settings.max_model_len is None and limits.max_model_len < config.max_positions:
        log.warning(
            f"max_model_len is lowered from {config.max_positions:,} to {limits.max_model_len:,}, "
            "which is what the KV pool holds. Raise --kv-cache-memory for more."
        )
    return runner


def find_device(name: str) -> torch.device:
    num_gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not num_gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        raise SetupError(f"There is no device {name}: torch sees {num_gpus} GPUs.")
    return torch.device("cuda", index)


def _weight_dtype(settings: Settings, weights: WeightSource, device: torch.device) -> torch.dtype:
    too_wide = weights.dtype.itemsize > 2 and device.type != "cpu"
    return _choose(settings.dtype, torch.bfloat16 if too_wide else weights.dtype)


def _choose(name: str, default: torch.dtype) -> torch.dtype:
    return default if name == "auto" else getattr(torch, name)
