"""The tensors that ranks exchange, over gloo on CPUs and NCCL on GPUs."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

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
        self, shard: Shard, store: object, host: str, device: torch.device, clock: BusyClock
    ) -> None:
        self._shard, self._clock = shard, clock
        self._device = device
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

    def take_input(self, x: Tensor) -> None:
        with self._waiting():
            if self._input is not None:
                self._input.recv([x], 0, 0).wait()
            elif self._shards is not None:
                self._shards.broadcast([x]).wait()

    def sum_shards(self, term: Tensor) -> Tensor:
        assert self._shards is not None
        with self._waiting():
            if term.is_cuda:
                self._shards.allreduce([term]).wait()
                return term
            # Gloo's allreduce adds in an order that depends on a row's place in the batch.
            terms = [torch.empty_like(term) for _ in range(self._shard.tensor_size)]
            self._shards.allgather([terms], [term]).wait()
        return sum(terms[1:], terms[0])

    def pass_on(self, x: Tensor) -> None:
        if self._output is not None:
            with self._waiting():
                self._output.send([x], 1, 0).wait()

    def take_back(self, x: Tensor) -> None:
        """Wait for the last stage's output. Rank 0 calls this off its step thread."""
        assert self._result is not None
        try:
            if self._stream is None:
                self._result.recv([x], 0, 0).wait()
                return
            torch.cuda.set_device(self._device)
            # The step thread's stream may still be using the memory that `x` was given.
            self._stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(self._stream):
                self._result.recv([x], 0, 0).wait()
            self._stream.synchronize()
        except RuntimeError as error:
            raise RankLost(str(error)) from error

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._clock.stop()
        try:
            yield
        except RuntimeError as error:
            raise RankLost(str(error)) from error
        self._clock.start()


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
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = TIMEOUT
    return dist.ProcessGroupGloo(store, rank, size, options)
