"""Reads pages through NIXL, from one registered pool into another, in host or GPU memory.

Without RDMA, a read advances only while both ends poll, and NIXL's own progress thread would spin a
core. One thread here makes all calls to NIXL, and polls less often the longer nothing has happened.
It never stops, because a peer's read may outlive its handoff and cannot be cancelled.
"""

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.errors import SetupError
from baton.transport.frames import LinkError
from baton.transport.kv.pages import Indices, Layout, Spans

_LAST_POLL_S = 0.05
_PATIENCE = 200  # The pause between two polls is the time since the last job, divided by this.


class NixlTransport:
    reaches_gpus = True

    def __init__(self, memory: Tensor, *, on_loopback: bool) -> None:
        if on_loopback:  # UCX would listen on every interface.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        nixl = import_nixl()
        self._memory, self._gpu = memory, memory.device.index
        self._use_gpu()
        try:
            config = nixl.nixl_agent_config(enable_prog_thread=False)
            self._agent = nixl.nixl_agent(secrets.token_hex(8), config)
            self._agent.register_memory(memory)
        except Exception as error:  # NIXL's errors have no common base.
            raise SetupError(f"NIXL does not start: {error}. Check UCX's settings.") from error
        self.access: bytes = self._agent.get_agent_metadata()
        # Python 3.11's SimpleQueue can take a timeout of microseconds for no timeout at all.
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        # Only the polling thread uses the following.
        self._reads: dict[Future[None], tuple[Any, contextlib.ExitStack]] = {}
        self._names: dict[bytes, Any] = {}  # of remote agents, by their metadata
        self._num_users: Counter[bytes] = Counter()
        threading.Thread(target=self._poll, name="nixl", daemon=True).start()

    def connect(self, url: str, access: bytes) -> "_Source":
        self._jobs.put(partial(self._hold, access))
        return _Source(self, access)

    def expect_reads(self) -> None:
        self._jobs.put(lambda: None)

    def read(self, access: bytes, pool: Layout, spans: Spans, memory: Tensor) -> None:
        done: Future[None] = Future()
        self._jobs.put(partial(self._begin, done, access, pool, spans, memory))
        done.result()

    def disconnect(self, access: bytes) -> None:
        self._jobs.put(partial(self._release, access))

    def close(self) -> None:
        self._jobs.put(None)

    def _use_gpu(self) -> None:
        if self._gpu is not None:  # UCX needs the CUDA context on each thread that calls it.
            torch.cuda.set_device(self._gpu)

    def _poll(self) -> None:
        self._use_gpu()
        pause_s, worked_at = None, 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if (job := self._jobs.get(timeout=pause_s)) is None:
                    break
                job()
                worked_at = time.monotonic()
            with contextlib.suppress(Exception):  # A read reports its own errors.
                self._agent.get_new_notifs()
            for done in list(self._reads):
                self._check(done, self._agent.check_xfer_state)
            pause_s = min((time.monotonic() - worked_at) / _PATIENCE, _LAST_POLL_S)
        for done in self._reads:
            done.set_exception(LinkError("the worker is stopping"))

    def _begin(
        self, done: Future[None], access: bytes, pool: Layout, spans: Spans, memory: Tensor
    ) -> None:
        agent, cleanup = self._agent, contextlib.ExitStack()

        def describe(address: int, starts: Indices, gpu: int | None) -> Any:
            columns = address + starts, spans.lengths, np.full_like(starts, gpu or 0)
            rows = np.stack(columns, axis=1).astype(np.uint64)
            return agent.get_xfer_descs(rows, "DRAM" if gpu is None else "VRAM")

        self._hold(access)
        cleanup.callback(self._release, access)
        try:
            if access not in self._names:
                self._names[access] = agent.add_remote_agent(access)
            if memory.data_ptr() != self._memory.data_ptr():
                cleanup.callback(agent.deregister_memory, agent.register_memory(memory))
            handle = agent.initialize_xfer(
                "READ",
                describe(memory.data_ptr(), spans.ours, memory.device.index),
                describe(pool.address, spans.theirs, pool.gpu),
                self._names[access],
            )
        except Exception as error:
            self._names.pop(access, None)  # NIXL forgets an agent whose connection has broken.
            _end(done, cleanup, str(error))
        else:
            self._reads[done] = handle, cleanup
            self._check(done, agent.transfer)

    def _check(self, done: Future[None], find_state: Callable[[Any], str]) -> None:
        handle, cleanup = self._reads[done]
        try:
            state = find_state(handle)
        except Exception as error:
            state = str(error)
        if state == "PROC":
            return
        try:
            self._agent.release_xfer_handle(handle)
        except Exception:
            return  # In spite of its error, a part of the read is active and may still write.
        del self._reads[done]
        _end(done, cleanup, None if state == "DONE" else state)

    def _hold(self, access: bytes) -> None:
        """A remote agent stays known for as long as a source or a read holds it."""
        self._num_users[access] += 1

    def _release(self, access: bytes) -> None:
        self._num_users[access] -= 1
        if not self._num_users[access]:
            del self._num_users[access]
            if name := self._names.pop(access, None):
                with contextlib.suppress(Exception):
                    self._agent.remove_remote_agent(name)


class _Source:
    def __init__(self, transport: NixlTransport, access: bytes) -> None:
        self._transport = transport
        self._access = access
        self._is_closed = False

    def read(self, pool: Layout, spans: Spans, memory: Tensor) -> None:
        if self._is_closed:  # Once it has begun, a read cannot be cancelled.
            raise LinkError("it was cancelled")
        self._transport.read(self._access, pool, spans, memory)

    def close(self) -> None:
        self._is_closed = True
        self._transport.disconnect(self._access)


def _end(done: Future[None], cleanup: contextlib.ExitStack, problem: str | None) -> None:
    with contextlib.suppress(Exception):  # After an error, NIXL may have cleaned up by itself.
        cleanup.close()
    if problem is None:
        done.set_result(None)
    else:
        done.set_exception(LinkError(f"NIXL says {problem}"))


def import_nixl() -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    try:
        nixl = import_module("nixl")
    except ImportError as error:
        raise SetupError(
            f"--kv-transport nixl needs NIXL ({error}): pip install 'baton-serve[nixl]'"
        ) from error
    logging.getLogger("nixl").setLevel(logging.WARNING)
    return nixl
