"""Each family under tensor and pipeline parallelism, with and without an adapter.

Ranks are threads here, because a process takes seconds to start. tests/server/test_sharding.py runs
a few families on real processes.
"""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import safetensors.torch
import torch

from baton.errors import SetupError
from baton.kernels.cpu import CpuKernels
from baton.model.adapters import AdapterFiles
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.decoder import Decoder
from baton.model.shards import Shard
from baton.model.weights import Weights
from tests.model.logprobs import TOKENS, are_close, oracle_logprobs, plan_pass
from tests.tiny import FAMILIES, load_oracle, write_adapter, write_checkpoint


def dense_projections(folder):
    """Their full names, because PEFT extends a short name such as up_proj to the experts."""
    modules = load_oracle(folder).named_modules()
    names = [name for name, module in modules if isinstance(module, torch.nn.Linear)]
    wanted = (
        r"(layers\.\d.*proj(ection|_\w+)?|feed_forward\.w\d|shared_mlp.*|_gate|model_projection)$"
    )
    # PEFT refuses Mamba's output projection, latent attention absorbs kv_b_proj, and
    # o_a_proj is several matrices.
    left_out = r"tower|kv_b_proj|o_a_proj|router|(mixer|mamba)\.out_proj"
    return [name for name in names if re.search(wanted, name) and not re.search(left_out, name)]


def load_ranks(folder, tensor_size, num_stages):
    checkpoint = Checkpoint.find(str(folder))
    spec = read_config(checkpoint)
    return [
        Decoder(spec, CpuKernels(1), Weights(checkpoint, spec), torch.float32, shard)
        for shard in Shard(0, tensor_size, num_stages).all_ranks
    ]


def run_stage(decoders, x, adapter_rows):
    terms, barrier = [None] * len(decoders), threading.Barrier(len(decoders), timeout=60)

    def sum_shards(index, term):
        terms[index] = term
        barrier.wait()
        total = sum(terms)
        barrier.wait()
        return total

    def run_shard(decoder):
        own_sum = partial(sum_shards, decoder.shard.tensor_index)
        forward = replace(plan_pass(decoder), sum_shards=own_sum, adapters=adapter_rows)
        return decoder.run_layers(x.clone(), forward)

    with ThreadPoolExecutor(len(decoders)) as threads:
        first, *others = threads.map(run_shard, decoders)
    assert all(torch.equal(first, other) for other in others)
    return first


def run_ranks(ranks, adapter_rows=None):
    head, forward = ranks[0], plan_pass(ranks[0])
    x = head.embed(forward).clone()
    for stage in range(head.shard.num_stages):
        x = run_stage([rank for rank in ranks if rank.shard.stage == stage], x, adapter_rows)
    return head.logits(x, forward.rows.logit_rows).log_softmax(dim=-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_and_sharded_models_match_transformers_and_peft(tmp_path, family):
    model, adapter = write_checkpoint(tmp_path / "model", family), tmp_path / "adapter"
    oracle = write_adapter(adapter, model, target_modules=dense_projections(model))
    adapted = oracle_logprobs(oracle)
    with oracle.disable_adapter():
        base = oracle_logprobs(oracle)
    assert not are_close(adapted, base)
    can_have_stages = not read_config(Checkpoint.find(str(model))).layer_inputs
    for tensor_size, num_stages in [(1, 1), (2, 1 + can_have_stages)]:
        ranks = load_ranks(model, tensor_size, num_stages)
        for rank in ranks:
            rank.put_adapter(0, AdapterFiles.read(str(adapter)).factors(rank.spec))
        assert are_close(run_ranks(ranks), base)
        assert are_close(run_ranks(ranks, [(0, torch.arange(len(TOKENS)))]), adapted)


def test_an_adapter_that_peft_trained_on_the_experts_is_refused_by_name(tmp_path):
    model, adapter = write_checkpoint(tmp_path / "model", "gpt_oss"), tmp_path / "adapter"
    targets = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}
    write_adapter(adapter, model, **targets)
    with pytest.raises(SetupError, match=r"changes the experts \(.*mlp\.experts"):
        AdapterFiles.read(str(adapter)).factors(read_config(Checkpoint.find(str(model))))


@pytest.mark.parametrize(
    ("family", "target", "words"),
    [
        ("mixtral", "block_sparse_moe.experts.3.w1", "changes the experts"),
        ("qwen3_moe", "mlp.experts.0.up_proj", "changes the experts"),
        ("granitemoe", "block_sparse_moe.input_linear", "changes the experts"),
        ("mixtral", "block_sparse_moe.gate", "is not supported"),
    ],
)
def test_an_adapter_on_published_experts_or_a_router_is_refused_by_name(
    tmp_path, family, target, words
):
    spec = read_config(Checkpoint.find(str(write_checkpoint(tmp_path, family))))
    prefix = f"base_model.model.model.layers.1.{target}"
    tensors = {f"{prefix}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    with pytest.raises(SetupError, match=words) as refusal:
        AdapterFiles(b"{}", safetensors.torch.save(tensors)).factors(spec)
    assert target in str(refusal.value)
