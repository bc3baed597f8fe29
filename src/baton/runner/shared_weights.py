"""Builds a decoder on the C kernels whose matrices lie in the machine's weight cache."""

import logging
from importlib.resources import files
from pathlib import Path

import torch
import xxhash

from baton.errors import SetupError
from baton.kernels.cpu import CpuKernels
from baton.kernels.interface import Backend
from baton.model.decoder import Decoder
from baton.model.shards import Shard
from baton.model.spec import ModelSpec
from baton.model.weights import Weights
from baton.runner import weight_cache
from baton.settings import Settings

log = logging.getLogger(__name__)


def load_shared(
    settings: Settings,
    spec: ModelSpec,
    kernels: Backend,
    weights: Weights,
    dtype: torch.dtype,
    shard: Shard,
) -> Decoder | None:
    """If the cache cannot hold the weights, this warns and returns None."""
    assert isinstance(kernels, CpuKernels)
    digests = weights.digest_all()

    def produce(write: weight_cache.Write) -> None:
        again = weights.reopen()
        with kernels.recording(write):
            Decoder(spec, kernels, again, dtype, shard)
        if not again.digests.items() <= digests.items():
            raise SetupError("The checkpoint's files changed while they were being loaded.")

    key = repr((_CODE_DIGEST, kernels.name, spec, shard, dtype, weights.fingerprint, digests))
    num_bytes = shard.count_bytes(spec, weights.count_bytes(dtype, packs_codes=True))
    try:
        folder = weight_cache.find_folder(settings.weight_cache_dir)
        content = weight_cache.WeightCache(folder, settings.weight_cache_size).open(
            key, num_bytes, produce
        )
    except OSError as error:
        log.warning(
            "This worker keeps its own copy of the weights, since it cannot share them through "
            f"--weight-cache-dir: {error}."
        )
        return None
    with kernels.mapping(content):
        return Decoder(spec, kernels, weights, dtype, shard)


def _digest_code() -> str:
    """A digest of the code that lays the matrices out, so that no other version's file is used."""
    digest, root = xxhash.xxh3_128(), Path(str(files("baton")))
    for pattern in ("model/**/*.py", "kernels/**/*.py", "kernels/cpu/_native*.so"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_CODE_DIGEST = _digest_code()  # An upgrade may replace the files while this code still runs.
