"""The log-probabilities of every token at every position of one text, by Baton and transformers."""

import numpy as np
import torch
from msgspec.structs import replace

from baton.kernels.steps import Batch
from baton.model.checkpoint import Checkpoint
from baton.model.parts.forward import Forward
from baton.runner.load import load_runner
from baton.runner.pool import KVPool
from baton.settings import Settings
from tests.client import token_prompt
from tests.steps import LIMITS, scatter_blocks

TOKENS = token_prompt(80)  # longer than the windows and original contexts of the tiny models
_BLOCK_SIZE = 16


def load_decoder(folder, **settings):
    # Measuring the free memory would take a sixth of a tiny model's load.
    sizes = {"threads": 1, "num_kv_blocks": 64, "max_model_len": 100, "worker_memory": "4GiB"}
    settings = Settings(model=str(folder), device="cpu", **sizes, **settings)
    return load_runner(settings, Checkpoint.find(settings.model))[0].decoder


def plan_pass(decoder):
    """One pass over all of `TOKENS`, with a new cache for the decoder's share of the model."""
    count, kernels, whole = len(TOKENS), decoder.kernels, decoder.spec.cache("float32")
    blocks = scatter_blocks(whole, count, _BLOCK_SIZE)
    limits = replace(LIMITS, block_size=_BLOCK_SIZE, state_blocks=len(blocks.state))
    pool = KVPool(kernels, decoder.shard.cache(decoder.spec, "float32"), limits, len(blocks.all))
    batch = Batch(
        tokens=np.int32(TOKENS),
        row_starts=np.int32([0, count]),
        lengths=np.int32([count]),
        block_tables=np.int32(blocks.tables)[:, None],
        logit_rows=np.int32(range(count)),
        state_sources=np.int32([blocks.state]),
        state_targets=np.int32([blocks.state])[:0],
        are_long=np.int32([1] * (count > (decoder.spec.short_context or count))),
    )
    plan = kernels.plan_pass(batch, pool.caches, pool.memory if blocks.state else None)
    return Forward(**vars(plan))


def baton_logprobs(folder, **settings):
    decoder = load_decoder(folder, **settings)
    return decoder(plan_pass(decoder)).log_softmax(dim=-1)


def oracle_logprobs(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS]), use_cache=False).logits[0].log_softmax(dim=-1)


def are_close(actual, expected):
    return actual.shape == expected.shape and bool((actual - expected).abs().max() < 1e-3)
