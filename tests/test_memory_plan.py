"""How `baton serve` divides host memory among its workers, on one machine and on Ray."""

import pytest
import torch

from baton.errors import SetupError
from baton.host import PROCESS_BYTES
from baton.launch import memory
from baton.launch.ray.memory import ClusterMemory, Node
from baton.runner.sizing import fit_limits, memory_budget
from baton.settings import Settings
from benchmarks.gpu_check.workload import LLAMA_8B

GIB = 1 << 30
CPU = torch.device("cpu")


def worker(**settings):
    return Settings(**{"model": "m", "device": "cpu", "threads": 2} | settings)


@pytest.fixture
def plan(monkeypatch):
    """The GiB of each worker, where 24 are available beside the gateway."""
    monkeypatch.setattr(memory, "available_memory", lambda share: 24 * GIB * share + PROCESS_BYTES)

    def plan(*workers, sharing=2):
        placed = [worker(workers_per_device=sharing, **own) for own in workers]
        return [settings.worker_memory // GIB for settings in memory.plan_memory(placed)]

    return plan


def test_offload_memory_is_set_aside_before_the_rest_is_divided(plan):
    assert plan({}, {}) == [12, 12]
    assert plan({"kv_offload_memory": "16GiB"}, {}) == [20, 4]
    assert plan({"device": "cuda:0", "kv_offload_memory": "8GiB"}, {}, sharing=1) == [8, 16]


def test_offload_memory_of_gpu_workers_must_fit_together(plan):
    with pytest.raises(SetupError, match=r"add up to 32\.0 GiB, and this machine has 24\.0 GiB"):
        plan(*[{"device": "cuda:0", "kv_offload_memory": "16GiB"}] * 2)


def test_memory_that_the_operator_set_is_kept(plan):
    assert plan({"worker_memory": "4GiB"}, {}) == [4, 20]
    assert plan(*[{"worker_memory": "30GiB"}] * 2) == [30, 30]


def test_room_is_left_for_workers_that_someone_else_starts(plan):
    assert plan({}, {}, sharing=4) == [6, 6]


def test_the_ranks_divide_what_the_offload_memory_leaves():
    settings = worker(worker_memory="10GiB", kv_offload_memory="2GiB", tensor_parallel_size=2)
    assert memory_budget(settings, CPU) == 4 * GIB - PROCESS_BYTES


def test_offload_memory_beyond_the_workers_memory_is_named():
    settings = worker(worker_memory="1GiB", kv_offload_memory="2GiB")
    with pytest.raises(SetupError, match=r"\(2.0 GiB\) exceeds .* 1.0 GiB .* --worker-memory"):
        fit_limits(settings, LLAMA_8B.model_spec(), CPU, "float16", 0)


def node(id, available, total=32, cores=4):
    return Node(id, cores, total * GIB, available * GIB)


class Cluster:
    def __init__(self, **workers):
        """Each worker comes with the nodes of its ranks."""
        self._memory, self._workers = ClusterMemory(), workers
        for id, (settings, *nodes) in workers.items():
            self._memory.place(id, settings, nodes)
        self.first = [self._memory.settings_for(id) for id in workers]
        self.first_gib = [settings.worker_memory / GIB for settings in self.first]

    def restart(self, id, *nodes):
        self._memory.place(id, self._workers[id][0], nodes)
        return self._memory.settings_for(id)


@pytest.fixture
def cluster():
    offloading = worker(kv_offload_memory="8GiB")
    return Cluster(prefill=(offloading, node("a", 28)), decode=(worker(), node("a", 27)))


def test_a_node_is_measured_once_and_its_offload_memory_is_set_aside(cluster):
    assert cluster.first_gib == [18, 10]


@pytest.mark.parametrize("id", ["a", "b"], ids=["its node", "an equal node"])
def test_a_ray_worker_restarts_with_its_first_memory_whatever_is_free(cluster, id):
    assert cluster.restart("prefill", node(id, 1)) == cluster.first[0]


def test_a_ray_worker_takes_what_a_smaller_node_has_until_it_moves_on(cluster, caplog):
    moved = cluster.restart("prefill", node("small", 6, total=7, cores=2))
    assert (moved.worker_memory, moved.kv_offload_memory) == (6 * GIB, None)
    assert "prefill has moved to a smaller node" in caplog.text
    assert cluster.restart("prefill", node("small", 1, total=7, cores=2)) == moved
    assert cluster.restart("prefill", node("large", 100, total=128)) == cluster.first[0]


def test_a_ray_worker_on_a_gpu_gives_up_offload_memory_that_its_new_node_lacks():
    cluster = Cluster(decode=(worker(device="cuda", kv_offload_memory="20GiB"), node("a", 28)))
    assert cluster.restart("decode", node("b", 28)).kv_offload_memory == 20 * GIB
    assert cluster.restart("decode", node("c", 15, total=16)).kv_offload_memory is None


def test_the_node_with_the_least_memory_for_a_rank_sizes_all_ranks():
    sharded = worker(tensor_parallel_size=2)
    assert Cluster(decode=(sharded, node("a", 28), node("b", 8))).first_gib == [8]


def test_workers_with_unequal_threads_do_not_get_more_than_their_node_has():
    place = node("a", 24, cores=8)
    cluster = Cluster(prefill=(worker(threads=5), place), decode=(worker(threads=3), place))
    assert cluster.first_gib == [15, 9]


def test_the_offload_memory_on_a_node_must_fit_together():
    placed = worker(kv_offload_memory="16GiB"), node("a", 28)
    with pytest.raises(SetupError, match=r"add up to 32\.0 GiB, and a node of prefill has 28\.0"):
        Cluster(prefill=placed, decode=placed)
