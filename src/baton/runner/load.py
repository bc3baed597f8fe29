"""Builds a runner from settings and a checkpoint."""

from collections.abc import Callable

import torch

from baton.errors import SetupError
from baton.kernels import select_kernels
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.decoder import Decoder
from baton.model.weights import Weights
from baton.runner.runner import Runner
from baton.runner.sizing import count_threads, fit_limits
from baton.settings import Settings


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
    on_cpu = device.type == "cpu"
    own_dtype = torch.bfloat16 if weights.dtype.itemsize > 2 and not on_cpu else weights.dtype
    dtype = _choose(settings.dtype, own_dtype)
    kv_dtype = _choose(settings.kv_cache_dtype, torch.float16 if on_cpu else dtype)
    kernels = select_kernels(settings.kernels, device, dtype, count_threads(settings))
    held_dtype = kernels.dtype if kernels.name == "reference" else dtype
    weight_bytes = weights.num_parameters * held_dtype.itemsize
    limits = fit_limits(settings, config, device, kv_dtype, weight_bytes)
    decoder = Decoder(config, kernels, weights.take, dtype)
    fingerprint = {
        "weights": weights.close(),
        "positions": config.positions,
        "heads": f"{config.num_heads}/{config.num_kv_heads} x {config.head_dim}",
        "norm epsilon": str(config.norm_eps),
        "dtype": str(dtype).removeprefix("torch."),
        "KV dtype": str(kv_dtype).removeprefix("torch."),
    }
    return Runner(decoder, limits, kv_dtype), fingerprint


def find_device(name: str) -> torch.device:
    num_gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not num_gpus):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= num_gpus:
        raise SetupError(f"There is no device {name}: torch sees {num_gpus} GPUs.")
    return torch.device("cuda", index)


def _choose(name: str, default: torch.dtype) -> torch.dtype:
    return default if name == "auto" else getattr(torch, name)
