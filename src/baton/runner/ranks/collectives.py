"""The tensors that ranks exchange, over gloo on CPUs and NCCL on GPUs."""

import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from baton.kernels.interface import Backend
from baton.model.shards import Shard
from baton.runner.ranks.blame import BusyClock

dist: Any = torch.distributed  # Its stores and groups are not in its type information.

TIMEOUT = timedelta(days=1)
"""In effect none: the engine times each step, and ends the whole group if one is late."""


class RankLost(Exception):
    """A connection to another rank has broken. `Group.explain` says which rank was lost."""


class Collectives:
    """One rank's process groups: one for its stage's tensor shards, and one for each neighbour.

    Each edge of the pipeline is a group of its own, so that no two threads share a group. torch's
    default group is not used, because one process may be rank 0 of several workers.
    """

    def __init__(
        self, shard: Shard, store: object, host: str, kernels: Backend, clock: BusyClock
    ) -> None:
        self._shard, self._waiting = shard, partial(clock.waiting, RankLost)
        self._device = device = kernels.device
        self._adds_in_order = device.type == "cpu" or kernels.is_deterministic
        self._sending: Any = None  # on a GPU, the last send
        clock.watch(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

        def join(name: str, rank: int, size: int) -> Any:
            return new_group(dist.PrefixStore(name, store), rank, size, host, device)

        stage, index, last = shard.stage, shard.tensor_index, shard.num_stages - 1
        self._shards = self._input = self._output = self._result = None
        if shard.tensor_size > 1:
            self._shards = join(f"stage {stage}", index, shard.tensor_size)
        if stage > 0:
            self._input = join(f"into {stage} {index}", 1, 2)
        if stage < last:
            self._output = join(f"into {stage + 1} {index}", 0, 2)
        elif last and index == 0:
            self._output = join("result", 0, 2)
        if last and shard.rank == 0:
            self._result = join("result", 1, 2)

    def broadcast(self, x: Tensor) -> None:
        """From the stage's first tensor shard to the others."""
        if self._shards is not None:
            with self._waiting():
                self._shards.broadcast([x]).wait()

    def sum_shards(self, term: Tensor) -> Tensor:
        if self._shards is None:
            return term
        with self._waiting():
            if not self._adds_in_order:
                self._shards.allreduce([term]).wait()
                return term
            # An allreduce adds in an order that depends on a row's place in the batch.
            terms = [torch.empty_like(term) for _ in range(self._shard.tensor_size)]
            self._shards.allgather([terms], [term]).wait()
        return sum(terms[1:], terms[0])

    def receive(self, x: Tensor) -> None:
        """From the previous stage, if there is one."""
        if self._input is not None:
            with self._waiting():
                self._input.recv([x], 0, 0).wait()

    def pass_on(self, x: Tensor) -> None:
        """To the next stage, if there is one, or from the last stage back to rank 0."""
        if self._output is None:
            return
        with self._waiting():
            if self._stream is None:
                self._output.send([x], 1, 0).wait()
                return
            # NCCL's `wait` holds up all later work of the stream until the next stage is ready,
            # including the sampling of an earlier step. So only the next send waits for this one.
            if self._sending is not None:
                self._sending.wait()
            self._sending = self._output.send([x.clone()], 1, 0)

    def take_back(self, like: Tensor) -> tuple[Tensor, Callable[[], None]]:
        """A tensor for the last stage's output, and a function that waits until it is there.

        Rank 0 calls that function off its step thread. On a GPU the receive has its own stream and
        its own memory, so that it need not wait for the steps' stream. That stream may hold the
        next step's send, which in turn can end only after this receive.
        """
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            x = torch.empty_like(like)
        if self._stream is not None:
            x.record_stream(torch.cuda.current_stream())
        return x, partial(self._receive_result, x)

    def _receive_result(self, x: Tensor) -> None:
        assert self._result is not None
        try:
            if self._stream is None:
                self._result.recv([x], 0, 0).wait()
                return
            torch.cuda.set_device(self._device)
            with torch.cuda.stream(self._stream):
                self._result.recv([x], 0, 0).wait()
            self._stream.synchronize()
        except RuntimeError as error:
            raise RankLost(str(error)) from error


def open_store(host: str) -> tuple[Any, int]:
    """A store at which ranks meet to connect their collectives, and its port."""
    listener = socket.create_server((host, 0), backlog=2048)
    port = listener.getsockname()[1]
    # Given only a port, the store would listen on every interface.
    return dist.TCPStore(host, port, None, True, TIMEOUT, master_listen_fd=listener.detach()), port


def new_group(store: object, rank: int, size: int, host: str, device: torch.device) -> Any:
    if device.type == "cuda":
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        return dist.ProcessGroupNCCL(store, rank, size, options)
    # Left to itself, gloo listens on the address that the machine's name resolves to.
    options = dist.ProcessGroupGloo._Options()
    with ThreadPoolExecutor(1, "gloo", _stop_preempting) as starter:
        starting = starter.submit(dist.ProcessGroupGloo.create_device, hostname=host)
    options._devices = [starting.result()]
    options._timeout = TIMEOUT
    return dist.ProcessGroupGloo(store, rank, size, options)


def _stop_preempting() -> None:
    """Keeps this thread, and those that it starts, from preempting others when they wake.

    gloo's socket thread spins while another thread holds a connection's lock. If it has just
    preempted that thread, it spins for its whole time slice.
    """
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
