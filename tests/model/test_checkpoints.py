"""Baton reads the same files and tensors of a checkpoint as transformers does."""

import json
import os
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch

from baton.core.protocol.step import Token
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.formats import safetensors_files
from baton.model.weights import Weights
from baton.runner.load import load_runner
from baton.settings import Settings
from tests.model.test_parity import assert_matches_transformers, generate
from tests.quantized import change_config
from tests.tiny import write_adapter, write_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PROMPT = list(range(3, 40))


def open_weights(model):
    checkpoint = Checkpoint.find(str(model))
    return Weights(checkpoint, read_config(checkpoint))


def write_tied(folder, **tables):
    """A checkpoint whose config ties the head. Each keyword makes a table from the embedding."""
    file = write_checkpoint(folder, tie_word_embeddings=True) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    table, names = tensors.pop(EMBEDDING), {"embedding": EMBEDDING, "head": HEAD}
    tensors |= {names[name]: make(table) for name, make in tables.items()}
    safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})
    return folder


def load(model, **settings):
    settings = Settings(model=str(model), device="cpu", num_kv_blocks=8, **settings)
    return load_runner(settings, Checkpoint.find(settings.model))


def digest(model):
    return load(model)[1]["weights"]


def assert_is_served_as_transformers_would(model):
    assert_matches_transformers(model, PROMPT, generate(model, "cpu", PROMPT, 4, chunk=64))


@pytest.mark.parametrize(
    "tables",
    [
        {"embedding": torch.clone, "head": torch.neg},
        {"embedding": torch.clone, "head": torch.clone},
        {"head": torch.clone},
    ],
    ids=["own head", "copied head", "only the head"],
)
def test_a_tied_head_is_served_as_transformers_would(tmp_path, tables):
    assert_is_served_as_transformers_would(write_tied(tmp_path, **tables))


async def test_a_sharded_worker_serves_a_tied_checkpoints_own_head(servers, tmp_path):
    model = write_tied(tmp_path, embedding=torch.clone, head=torch.neg)
    settings = {"model": str(model), "kv_cache_dtype": "float32", "min_remote_tokens": 8}
    client = await servers.cluster(**settings, decode={"pipeline_parallel_size": 2})
    choice = await client.generate(PROMPT, 4, temperature=0, logprobs=0)
    sampled = map(Token, choice["token_ids"], choice["logprobs"]["token_logprobs"])
    assert_matches_transformers(model, PROMPT, list(sampled))
    assert sum(worker["handoffs"]["completed"] for worker in (await client.idle()).values())


def test_the_fingerprint_covers_the_head_that_is_served(tmp_path):
    plain = digest(write_tied(tmp_path / "plain", embedding=torch.clone))
    own = digest(write_tied(tmp_path / "own", embedding=torch.clone, head=torch.neg))
    other = digest(write_tied(tmp_path / "other", embedding=torch.clone, head=torch.abs))
    assert len({plain, own, other}) == 3
    assert digest(write_tied(tmp_path / "copy", embedding=torch.clone, head=torch.clone)) == plain
    assert digest(write_tied(tmp_path / "head", head=torch.clone)) == plain
    change_config(tmp_path / "own", tie_word_embeddings=False)
    assert digest(tmp_path / "own") == own


def test_a_saved_copy_of_a_tied_head_is_not_counted_as_memory(tmp_path):
    def count(model):
        weights = open_weights(model)
        assert weights.tie_head()
        return sum(weights.count_bytes(torch.bfloat16, packs_codes=True).values())

    copy = write_tied(tmp_path / "copy", embedding=torch.clone, head=torch.clone)
    assert count(copy) == count(write_tied(tmp_path / "plain", embedding=torch.clone))


def test_a_tied_head_of_another_shape_is_named(tmp_path):
    write_tied(tmp_path, embedding=torch.clone, head=lambda table: table[:5].clone())
    with pytest.raises(SetupError, match=r"lm_head.weight has shape \[5, 64\]"):
        load(tmp_path)


def test_a_draft_model_is_read_by_the_same_rules(tiny_model, tmp_path):
    load(tiny_model, speculative_model=str(write_tied(tmp_path / "head", head=torch.clone)))
    change_config(write_checkpoint(tmp_path / "cut"), num_hidden_layers=1)
    with pytest.raises(SetupError, match=r"tensor model.layers.1.* is not supported"):
        load(tiny_model, speculative_model=str(tmp_path / "cut"))


@pytest.mark.parametrize("keeps_shards", [False, True])
def test_a_whole_file_wins_over_a_stale_index(tmp_path, keeps_shards):
    model = write_checkpoint(tmp_path / "model", max_shard_size="40KB")
    for shard in [] if keeps_shards else model.glob("*.safetensors"):
        shard.unlink()
    shutil.copy(write_checkpoint(tmp_path / "new", seed=1) / "model.safetensors", model)
    assert_is_served_as_transformers_would(model)


def test_the_file_that_the_config_names_wins(tmp_path):
    model, new = write_checkpoint(tmp_path / "model"), write_checkpoint(tmp_path / "new", seed=1)
    shutil.copy(new / "model.safetensors", model / "tuned.safetensors")
    change_config(model, transformers_weights="tuned.safetensors")
    assert_is_served_as_transformers_would(model)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ([], "index.json of .* no weight_map"),
        ({"a": 5}, "5 is not a file in its folder"),
        ({"a": "../new.safetensors"}, "'../new.safetensors' is not a file in its folder"),
        ({"a": "gone.safetensors"}, "has no gone.safetensors"),
    ],
)
def test_a_bad_index_is_named(tmp_path, weight_map, message):
    model = write_checkpoint(tmp_path / "model")
    (model / "model.safetensors").rename(tmp_path / "new.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(SetupError, match=message):
        load(model)


def test_an_adapter_in_the_models_folder_is_named(tmp_path):
    write_adapter(tmp_path, write_checkpoint(tmp_path))
    with pytest.raises(SetupError, match=r"adapter_config.json.*--lora-modules"):
        load(tmp_path)


def test_a_file_is_opened_again_only_when_much_of_it_has_been_read(tmp_path, monkeypatch):
    def count_opens():
        weights = open_weights(tmp_path)
        with mock.patch.object(safetensors_files, "safe_open", wraps=safetensors.safe_open) as spy:
            return weights.digest_all(), spy.call_count

    size = (write_checkpoint(tmp_path, "mixtral") / "model.safetensors").stat().st_size
    digests, num_opens = count_opens()
    assert len(digests) > 40 and num_opens == 1
    monkeypatch.setattr(safetensors_files, "_MAX_BYTES_PER_OPEN", size // 3)
    assert count_opens() == (digests, 3)


def test_a_file_that_is_cut_short_between_two_reads_is_named(tmp_path):
    weights = open_weights(write_checkpoint(tmp_path))
    weights.take("model.norm.weight", 64)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(SetupError, match=r"Cannot read .* in .*model\.safetensors"):
        weights.digest_all()


def test_a_loaded_model_leaves_its_files_unmapped(tmp_path):
    settings = Settings(model=str(write_checkpoint(tmp_path)), device="cpu", num_kv_blocks=8)
    runner, _ = load_runner(settings, Checkpoint.find(settings.model))
    with open("/proc/self/maps") as maps:
        assert runner and str(tmp_path) not in maps.read()
