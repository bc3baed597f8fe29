"""What a worker checks before it takes new weights, and the copies that it keeps."""

import json
import os
import shutil

import pytest
import safetensors.torch

from baton.model.checkpoint import Checkpoint
from baton.model.copies import Copies
from tests.tiny import write_checkpoint

ROUTE = "/update_weights_from_disk"


def edit_tensors(change):
    def edit(folder):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        change(tensors)
        safetensors.torch.save_file(tensors, folder / "new.safetensors")
        (folder / "new.safetensors").replace(folder / "model.safetensors")

    return edit


def edit_json(file, **fields):
    return lambda folder: (folder / file).write_text(
        json.dumps(json.loads((folder / file).read_text()) | fields)
    )


NORM = "model.norm.weight"
FLAWS = {
    "is not a folder": shutil.rmtree,
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "Cannot read": lambda folder: os.truncate(folder / "model.safetensors", 5000),
    "NaN or infinite": edit_tensors(lambda tensors: tensors[NORM][3:4].fill_(float("nan"))),
    f"'{NORM}' is missing": edit_tensors(lambda tensors: tensors.pop(NORM)),
    f"'{NORM}' is [3]": edit_tensors(
        lambda tensors: tensors.update({NORM: tensors[NORM][:3].clone()})
    ),
    "is another model's": edit_json("config.json", rms_norm_eps=0.1),
    "another chat template": lambda folder: (folder / "chat_template.jinja").write_text("Hi"),
    "another set of EOS tokens": edit_json("generation_config.json", eos_token_id=[1, 2, 7]),
    "another set of sampling defaults": edit_json("generation_config.json", top_p=0.5),
}


async def test_a_bad_checkpoint_is_refused_by_its_flaw_and_changes_nothing(
    servers, tiny_model, tmp_path
):
    gateway = await servers.cluster()
    before = await gateway.post("/v1/completions", {"prompt": [5], "seed": 1})
    for index, (words, spoil) in enumerate(FLAWS.items()):
        spoil(folder := shutil.copytree(tiny_model, tmp_path / str(index)))
        status, answer = await gateway.call("POST", ROUTE, {"model_path": str(folder)})
        assert (status, answer["success"]) == (400, False)
        assert answer["message"].endswith("Nothing has changed.")
        assert words in answer["message"] == answer["error"]["message"]
    after = await gateway.post("/v1/completions", {"prompt": [5], "seed": 1})
    assert [after[key] == before[key] for key in ("choices", "system_fingerprint")] == [True] * 2
    assert (await gateway.metrics())("baton:weight_updates_total", result="failure") == len(FLAWS)


@pytest.mark.parametrize("cache_size", [0, 1000, 1 << 30])
async def test_the_same_weights_in_other_files_need_no_restart(servers, tmp_path, cache_size):
    gateway = await servers.cluster(
        checkpoint_cache_size=cache_size, weight_cache_dir=str(tmp_path / "cache")
    )
    folder = write_checkpoint(
        tmp_path / "shards", max_shard_size="40KB", max_position_embeddings=16384
    )
    answer = await gateway.post(ROUTE, {"model_path": str(folder)})
    assert {w["version"] for w in (await gateway.workers()).values()} == {
        answer["system_fingerprint"]
    }
    assert any(tmp_path.glob("cache/checkpoints/version-*")) == (cache_size > 1000)


async def test_updates_need_the_admin_key(servers, tiny_model):
    gateway = await servers.cluster(api_key="api", admin_key="admin")
    headers = {"Authorization": "Bearer api"}
    assert (await gateway.call("POST", ROUTE, {"model_path": str(tiny_model)}, headers=headers))[
        0
    ] == 401
    assert (await gateway.call("POST", ROUTE, {}))[1]["error"]["param"] == "model_path"


def test_copies_stay_within_their_size_and_none_that_is_held_is_deleted(tiny_model, tmp_path):
    sources = [
        Checkpoint.find(str(shutil.copytree(tiny_model, tmp_path / str(n)))) for n in range(4)
    ]
    room = int(2.5 * sum(file.stat().st_size for file in tiny_model.iterdir()))
    ours, theirs = (Copies(tmp_path / "copies", room) for _ in range(2))
    theirs.label(theirs.make(sources[0]), "held")
    for index in (1, 2):
        ours.label(path := ours.make(sources[index]), str(index))
        assert ours.make(sources[index]) == path
        ours.close()
    assert [bool(ours.find(digest)) for digest in ("held", "1", "2")] == [True, False, True]
    ours.hold("running", path)
    with pytest.raises(OSError, match="has no room"):
        ours.make(sources[3])
    assert ours.find("held") and ours.find("2")
    ours.close()
    theirs.close()
