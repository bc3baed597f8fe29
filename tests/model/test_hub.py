"""Models by name, from a hub on loopback and from the cache that it leaves."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, snapshot_download

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.tokenizer import Tokenizer
from tests.commands import run
from tests.tiny import write_checkpoint
from tests.vocabulary import VOCAB_SIZE

NAME, COMMIT = "baton/tiny", "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `server.repository` as the only commit of `NAME`."""

    lists_commits = True

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        folder, path = self.server.repository, self.path.partition("?")[0]
        files = [file for file in folder.rglob("*") if file.is_file()]
        wanted = folder / path.partition(f"{COMMIT}/")[2]
        if not (
            wanted.is_file() if "/resolve/" in path else self.lists_commits or COMMIT not in path
        ):
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound" if "/resolve/" in path else "")
            self.end_headers()
            return b""
        if "/resolve/" in path:
            body = wanted.read_bytes()
        elif "/tree/" in path:
            body = json.dumps([describe(file, folder) for file in files]).encode()
        else:
            siblings = [{"rfilename": str(file.relative_to(folder))} for file in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


def describe(file, folder):
    content, path = file.read_bytes(), str(file.relative_to(folder))
    oid = hashlib.sha1(content).hexdigest()
    return {"type": "file", "path": path, "size": len(content), "oid": oid}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repository = write_checkpoint(tmp_path / "repository", max_shard_size="40KB")
        (server.repository / "original").mkdir()
        for name in ("original/params.json", "original/tokenizer.model", "trainer_state.json"):
            (server.repository / name).write_text("{}")
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever).start()
        yield server.repository
        server.shutdown()


def names(files):
    return sorted(file.name for file in files)


@pytest.mark.parametrize("lists_commits", [True, False], ids=["the hub", "a plainer mirror"])
def test_only_the_files_that_are_read_are_downloaded(repository, monkeypatch, lists_commits):
    monkeypatch.setattr(Hub, "lists_commits", lists_commits)
    checkpoint = Checkpoint.find(NAME)
    assert not checkpoint.has_weights
    assert names(checkpoint.weight_files()) == names(repository.glob("*.safetensors"))
    left = set(names(repository.iterdir())) - set(names(checkpoint.folder.iterdir()))
    assert left == {"original", "trainer_state.json"}


def test_a_whole_file_on_the_hub_wins_over_a_stale_index(repository, tiny_model):
    shutil.copy(tiny_model / "model.safetensors", repository)
    checkpoint = Checkpoint.find(NAME)
    assert names(checkpoint.weight_files()) == ["model.safetensors"]
    assert names(checkpoint.folder.glob("*.safetensors")) == ["model.safetensors"]


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("left_out", ["original/*", "trainer_state.json", "tokenizer.model"])
def test_an_offline_cache_needs_only_the_files_that_are_read(
    repository, monkeypatch, caplog, left_out, revision
):
    (repository / "tokenizer.model").write_text("Beside tokenizer.json, nothing reads this.")
    snapshot_download(NAME, ignore_patterns=left_out)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = Checkpoint.find(NAME, revision)
    assert names(checkpoint.weight_files()) == names(repository.glob("*.safetensors"))
    assert Tokenizer(checkpoint, VOCAB_SIZE).encode("A", add_special_tokens=False) == [35]
    assert ("from the cache" in caplog.text) == (left_out == "tokenizer.model")


def test_an_offline_cache_without_a_shard_names_it(repository, monkeypatch):
    shard = names(repository.glob("*.safetensors"))[-1]
    snapshot_download(NAME, ignore_patterns=shard)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=f"has no {shard}"):
        Checkpoint.find(NAME).weight_files()


def quantize_config(repository):
    file = repository / "config.json"
    options = {"quantization_config": {"quant_method": "bitsandbytes"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def test_serve_refuses_a_config_before_it_downloads_weights_or_starts_workers(repository, tmp_path):
    quantize_config(repository)
    hub = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    hub |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    result = run("serve", NAME, "--port", 0, env=os.environ | hub)
    assert result.returncode != 0
    assert f"Cannot serve {NAME}: quantization_config" in result.stderr
    assert "decode-0" not in result.stderr, "The error must not come from a worker."
    assert names((tmp_path / "cache").rglob("config.json")) == ["config.json"]
    assert not names((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("setting", ["model", "speculative_model"])
async def test_a_worker_refuses_a_config_before_it_downloads_weights(servers, repository, setting):
    quantize_config(repository)
    with pytest.raises(SetupError, match=f"Cannot serve {NAME}: quantization_config"):
        await servers.worker("decode", **{setting: NAME})
    assert not names(Checkpoint.find(NAME).folder.glob("*.safetensors"))
