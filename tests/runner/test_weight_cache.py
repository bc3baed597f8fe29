"""Workers share packed weights through files, and no state of that folder gives wrong weights."""

import errno
import fcntl
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import safetensors.torch
from msgspec.structs import replace

from baton.core.protocol.step import Sampling
from baton.errors import SetupError
from baton.kernels.cpu import _native
from baton.model.checkpoint import Checkpoint
from baton.model.weights import Weights
from baton.runner import weight_cache
from baton.runner.load import load_runner
from baton.runner.weight_cache import WeightCache
from baton.settings import Settings
from tests.quantized import change_config
from tests.steps import begin_at, scatter_blocks, step_of
from tests.tiny import write_checkpoint


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model", "gpt_oss")


@pytest.fixture
def run(model, folder):
    def run(**values):
        """The logprobs of a prompt, the fingerprint, and the files that the runner has mapped."""
        values = {"weight_cache_dir": str(folder), "num_kv_blocks": 4} | values
        settings = Settings(model=str(model), device="cpu", **values)
        runner, fingerprint = load_runner(settings, Checkpoint.find(str(model)))
        new, s = begin_at(0, (), list(range(3, 23)), 0, Sampling(logprobs=5), is_scored=True)
        prompt = new, replace(s, blocks=scatter_blocks(runner.cache_spec, 20, 16))
        maps = psutil.Process().memory_maps(grouped=False)
        run.mapped = {(m.path, m.perms) for m in maps if m.path.startswith(str(folder))}
        return runner.run(step_of([prompt])), fingerprint

    return run


def change_one_weight(model):
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] += 1
    safetensors.torch.save_file(tensors, model / "new")
    (model / "new").replace(model / "model.safetensors")


def test_a_second_start_packs_nothing_and_gives_the_bits_of_private_weights(
    run, folder, monkeypatch
):
    private = run(weight_cache_size=0)
    assert not folder.exists()
    assert run() == private
    (file,) = folder.glob("*.packed")
    monkeypatch.setattr(_native, "pack", None)
    assert run() == private
    assert run.mapped == {(str(file), "r--s")}


def test_other_weights_and_another_dtype_get_files_of_their_own(run, model, folder):
    first = run()
    change_one_weight(model)
    assert first != run() == run(weight_cache_size=0)
    assert run(dtype="float16") == run(dtype="float16", weight_cache_size=0)
    assert len(list(folder.glob("*.packed"))) == 3


def test_the_same_weights_under_another_config_get_a_file_of_their_own(run, model, folder):
    first = run()
    change_config(model, swiglu_limit=0.1)
    assert first != run() == run(weight_cache_size=0)
    assert len(list(folder.glob("*.packed"))) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:5000], lambda data: data[:99] + b"\x55" * 9 + data[108:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_file_is_written_again(run, folder, damage):
    expected = run()
    (file,) = folder.glob("*.packed")
    whole = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(whole))
    (folder / "old.partial").write_bytes(b"of a writer that died")
    assert run() == expected
    assert file.read_bytes() == whole
    assert sorted(path.name for path in folder.iterdir()) == ["lock", file.name]


def test_a_checkpoint_that_changes_while_it_loads_is_not_cached(run, model, folder, monkeypatch):
    reopen = Weights.reopen
    monkeypatch.setattr(Weights, "reopen", lambda self: change_one_weight(model) or reopen(self))
    with pytest.raises(SetupError, match="changed while they were being loaded"):
        run()
    assert [path.name for path in folder.iterdir()] == ["lock"]


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("limit", "--weight-cache-size is 1.0 KiB"),
        ("disk", "its disk has only 1.0 MiB free"),
        ("no home", "has no home folder"),
        ("file", "Not a directory"),
        ("frozen writer", "another process has stopped"),
    ],
)
def test_a_worker_that_cannot_share_says_why_and_serves(
    run, folder, trouble, cause, monkeypatch, caplog, request
):
    expected, values = run(weight_cache_size=0), {}
    if trouble == "limit":
        values["weight_cache_size"] = "1KiB"
    elif trouble == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    elif trouble == "no home":
        values["weight_cache_dir"] = "~nobody-of-this-name/cache"
    elif trouble == "file":
        folder.touch()
    else:
        folder.mkdir()
        lock = os.open(folder / "lock", os.O_CREAT)
        request.addfinalizer(lambda: os.close(lock))
        fcntl.flock(lock, fcntl.LOCK_EX)
        monkeypatch.setattr(weight_cache, "PATIENCE_S", 0.1)
    assert run(**values) == expected
    (warning,) = [line for line in caplog.messages if "its own copy of the weights" in line]
    assert cause in warning


def test_a_disk_that_fills_up_midway_keeps_nothing(folder):
    def produce(write):
        write(memoryview(bytes(5 << 20)))
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        WeightCache(folder, 1 << 30).open("key", 9 << 20, produce)
    assert [path.name for path in folder.iterdir()] == ["lock"]


def test_the_least_recently_used_file_goes_and_stays_valid_for_its_users(folder):
    cache, produced = WeightCache(folder, 2500), []

    def use(key):
        for path in folder.glob("*.packed"):  # File times are too coarse to order quick uses.
            os.utime(path, (0, path.stat().st_mtime - 1))
        data = memoryview(key.encode() * 1000)
        return cache.open(key, 1000, lambda write: produced.append(key) or write(data))

    contents = [use(key) for key in "abacab"]
    assert produced == list("abcb")
    assert [bytes(content) for content in contents] == [key.encode() * 1000 for key in "abacab"]
    assert len(list(folder.glob("*.packed"))) == 2


def test_workers_that_start_together_pack_once(folder):
    together, produced, data = threading.Barrier(4), [], os.urandom(5 << 20)

    def start(index):
        together.wait()
        cache = WeightCache(folder, 1 << 30)
        return cache.open("key", 1, lambda write: produced.append(index) or write(memoryview(data)))

    with ThreadPoolExecutor(4) as threads:
        assert all(content == data for content in threads.map(start, range(4)))
    assert len(produced) == 1


def test_a_whole_file_under_another_keys_name_is_not_used(folder):
    cache = WeightCache(folder, 1 << 30)
    for key in "ab":
        cache.open(key, 1, lambda write, key=key: write(memoryview(key.encode())))
    first, second = folder.glob("*.packed")
    first.rename(folder / "aside")
    second.rename(first)
    (folder / "aside").rename(second)
    assert cache.open("a", 1, lambda write: write(memoryview(b"a"))) == b"a"


def test_old_files_make_room_on_a_disk_that_is_nearly_full(folder, monkeypatch):
    cache, data = WeightCache(folder, 1 << 30), memoryview(bytes(1000))
    cache.open("old", 1000, lambda write: write(data))
    (old,) = folder.glob("*.packed")
    usage = SimpleNamespace(free=weight_cache.MIN_FREE_BYTES + 500)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert cache.open("new", 1000, lambda write: write(data)) == data
    assert not old.exists()
