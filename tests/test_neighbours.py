"""Which workers of `baton serve` lend each other cores, and are charged one copy of the weights."""

import pytest

from baton.errors import SetupError
from baton.host import PROCESS_BYTES, Neighbours
from baton.launch import neighbours
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings


@pytest.fixture
def find(monkeypatch):
    monkeypatch.setattr(neighbours, "count_cores", lambda: 12)

    def find(*workers):
        common = {"model": "m", "device": "cpu", "workers_per_device": len(workers)}
        found = neighbours.find_neighbours([Settings(**common | own) for own in workers])
        return [(n.cores and n.cores[:3], n.num_sharing_weights) for n in found]

    return find


def test_by_default_all_workers_share_all_cores_and_the_weights(find):
    assert find({}, {}) == [((12, 2, 0), 2), ((12, 2, 1), 2)]


@pytest.mark.parametrize("other", [{"tensor_parallel_size": 2}, {"kernels": "reference"}])
def test_a_worker_that_cannot_lend_keeps_its_share(find, other):
    assert find({}, other, {}) == [((8, 2, 0), 2), (None, 1), ((8, 2, 1), 2)]


def test_a_number_of_threads_and_a_cache_of_no_size_turn_sharing_off(find):
    assert find({"threads": 3}, {}) == [(None, 2), (None, 2)]
    assert [count for _, count in find({"weight_cache_size": 0}, {})] == [1, 1]


def test_shared_weights_are_charged_once_and_a_private_copy_in_full(tiny_model, tmp_path):
    def load(folder):
        settings = Settings(
            model=str(tiny_model),
            device="cpu",
            weight_cache_dir=str(folder),
            num_kv_blocks=1,
            worker_memory=PROCESS_BYTES + weight_bytes * 3 // 4,
        )
        return load_runner(
            settings, Checkpoint.find(settings.model), neighbours=Neighbours(None, 2)
        )

    weight_bytes = (tiny_model / "model.safetensors").stat().st_size
    assert load(tmp_path)[0].limits.num_blocks == 1
    (tmp_path / "a file").touch()
    with pytest.raises(SetupError, match="Too little memory: the weights"):
        load(tmp_path / "a file")
