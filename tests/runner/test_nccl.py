"""What ranks do about NCCL's collectives, which return at once. Streams and groups are mocks."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from baton.launch.ray import actors
from baton.model.shards import Shard
from baton.runner.ranks import blame, collectives
from baton.runner.ranks.blame import BusyClock, name_stuck_rank

GPU = torch.device("cuda:0")


@pytest.fixture
def cuda(monkeypatch):
    """It records the calls to all streams and groups in their order."""
    calls = mock.Mock()

    @contextmanager
    def use(stream):
        stream.enter()
        yield
        stream.leave()

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: calls.own_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: calls.steps)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: stream.keeps())
    monkeypatch.setattr(collectives, "new_group", lambda *args: calls.group)
    return calls


def connect(shard, clock=None, is_deterministic=False):
    kernels = SimpleNamespace(device=GPU, is_deterministic=is_deterministic)
    store = collectives.dist.HashStore()
    return collectives.Collectives(shard, store, "127.0.0.1", kernels, clock or BusyClock())


def test_a_rank_whose_device_waits_for_a_stuck_peer_is_not_blamed(cuda, monkeypatch):
    shard, clock, now = Shard(0, 2), BusyClock(), 0.0
    monkeypatch.setattr(blame, "awake_time", lambda: now)
    connect(shard, clock).sum_shards(torch.ones(2))
    now, peer = 60.0, {Shard(1, 2): 59.0}  # The peer's last heartbeat is a second old.
    cuda.steps.query.return_value = False
    assert name_stuck_rank(peer | {shard: clock.busy_s}, 60).startswith("The rank 1 ")
    cuda.steps.query.return_value = True  # With its device idle, the host itself is stuck.
    assert name_stuck_rank(peer | {shard: clock.busy_s}, 60).startswith("The rank 0 ")


def test_the_receive_of_one_step_does_not_wait_behind_the_send_of_the_next(cuda):
    peers, x = connect(Shard(0, 1, 2)), torch.ones(2)
    peers.pass_on(x)
    _, receive = peers.take_back(x)
    peers.pass_on(x)
    receive()
    assert [name for name, _, _ in cuda.mock_calls] == [
        "group.send",
        *("own_stream.enter", "own_stream.leave", "steps.keeps"),  # the memory for the result
        *("group.send().wait", "group.send"),  # Nothing waits for the second send.
        *("own_stream.enter", "group.recv", "group.recv().wait", "own_stream.leave"),
        "own_stream.synchronize",
    ]
    assert cuda.group.send.call_args.args[0][0] is not x, "the next graph overwrites its output"


@pytest.mark.parametrize(("is_deterministic", "name"), [(False, "allreduce"), (True, "allgather")])
def test_deterministic_shards_add_in_their_own_order(cuda, is_deterministic, name):
    connect(Shard(0, 2), is_deterministic=is_deterministic).sum_shards(torch.ones(2))
    assert cuda.mock_calls[0][0] == f"group.{name}"


@pytest.mark.parametrize(
    ("visible", "given", "device"),
    [(None, [2], "cuda:2"), ("4,6", ["6"], "cuda:1"), ("GPU-a,GPU-b", ["GPU-a"], "cuda:0")],
)
def test_a_ray_actor_sees_every_card_and_takes_its_own(monkeypatch, visible, given, device):
    monkeypatch.setattr(actors.os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(actors.ray, "get_gpu_ids", lambda: given)
    assert actors.with_own_gpu({"device": "cuda:7"}) == {"device": device}
    monkeypatch.setattr(actors.ray, "remote", remote := mock.Mock())
    actors.start_actor(actors.RankActor, mock.Mock(bundle_specs=[{"CPU": 1, "GPU": 1}]), 0)
    variables = remote().options.call_args.kwargs["runtime_env"]["env_vars"]
    assert variables == {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
