"""A process's NIXL agent, and the buffers that it has registered."""

import asyncio
import logging
import os
import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.core.protocol.events import Stranded
from baton.errors import SetupError
from baton.transport.frames import LinkError

Buffer = NDArray[np.uint8]

_NUM_LIVE_BUFFERS = 8  # for each direction; a link uses one at a time
_LAST_POLL_S = 0.05
_PATIENCE = 50  # The pause between two polls is the time waited so far, divided by this.


@dataclass(eq=False)
class _Read:
    buffer: Buffer
    size: int
    task: asyncio.Task[None]


class NixlAgent:
    """NIXL's own progress thread would spin a core, so both ends poll, and only during a read."""

    def __init__(
        self,
        buffer_bytes: int,
        max_stranded: int,
        on_stranded: Callable[[Stranded], None],
        *,
        on_loopback: bool,
    ) -> None:
        if on_loopback:  # UCX would listen on every interface.
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        nixl = import_nixl()
        self.buffer_bytes = buffer_bytes
        self.to_offer: asyncio.LifoQueue[Buffer] = asyncio.LifoQueue()
        self._to_fill: asyncio.LifoQueue[Buffer] = asyncio.LifoQueue()
        self._memory = np.empty((2 * _NUM_LIVE_BUFFERS + max_stranded, buffer_bytes), np.uint8)
        for index, buffer in enumerate(self._memory):
            (self.to_offer if index < _NUM_LIVE_BUFFERS else self._to_fill).put_nowait(buffer)
        try:
            config = nixl.nixl_agent_config(enable_prog_thread=False)
            self._agent = nixl.nixl_agent(secrets.token_hex(8), config)
            region = (self._memory.ctypes.data, self._memory.nbytes, 0, "")
            self._agent.register_memory([region], "DRAM")
        except Exception as error:
            raise SetupError(f"NIXL does not start: {error}. Check UCX's settings.") from error
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._thread = ThreadPoolExecutor(1, "nixl")
        self._on_stranded = on_stranded
        self._stranded: set[_Read] = set()
        self._names: dict[bytes, Any] = {}  # of remote agents, by their metadata
        self._num_users: Counter[bytes] = Counter()

    async def serve_until(self, done: asyncio.Future[Any]) -> None:
        """Without RDMA, a peer's read advances only while this side polls."""

        def is_done() -> bool:
            self._agent.get_new_notifs()
            return done.done()

        await self._poll(is_done)

    async def read(self, metadata: bytes, address: int, size: int) -> memoryview:
        """If this is cancelled, the transfer is not: its buffer stays held until it ends."""
        buffer = await self._to_fill.get()
        self.hold(metadata)
        read = _Read(
            buffer, size, asyncio.create_task(self._fill(buffer[:size], metadata, address))
        )
        try:
            await asyncio.shield(read.task)
            return buffer[:size].copy().data
        finally:
            if not read.task.done():
                self._stranded.add(read)
                self._report()
            read.task.add_done_callback(lambda _: self._end(read, metadata))

    def hold(self, metadata: bytes) -> None:
        """A remote agent stays known for as long as a link or a read holds it."""
        self._num_users[metadata] += 1

    def release(self, metadata: bytes) -> None:
        self._num_users[metadata] -= 1
        if not self._num_users[metadata]:
            del self._num_users[metadata]
            self._thread.submit(self._forget, metadata)

    def _end(self, read: _Read, metadata: bytes) -> None:
        read.task.exception()  # Otherwise asyncio would log the error of an abandoned read.
        self._to_fill.put_nowait(read.buffer)
        self.release(metadata)
        if read in self._stranded:
            self._stranded.remove(read)
            self._report()

    def _report(self) -> None:
        self._on_stranded(Stranded(len(self._stranded), sum(r.size for r in self._stranded)))

    async def _fill(self, buffer: Buffer, metadata: bytes, address: int) -> None:
        agent, handle = self._agent, None

        def has_ended() -> bool:
            nonlocal handle
            if handle is None:
                if metadata not in self._names:
                    self._names[metadata] = agent.add_remote_agent(metadata)
                ours, theirs = (
                    agent.get_xfer_descs([(at, len(buffer), 0)], "DRAM")
                    for at in (buffer.ctypes.data, address)
                )
                handle = agent.initialize_xfer("READ", ours, theirs, self._names[metadata])
                state = agent.transfer(handle)
            else:
                state = agent.check_xfer_state(handle)
            if state == "ERR":
                raise LinkError("the transfer ended with an error")
            return bool(state == "DONE")

        try:
            await self._poll(has_ended)
        except Exception as error:  # NIXL's errors have no common base.
            raise LinkError(f"NIXL could not read its KV ({error})") from error
        finally:
            if handle is not None:
                self._thread.submit(agent.release_xfer_handle, handle)

    def _forget(self, metadata: bytes) -> None:
        if name := self._names.pop(metadata, None):
            self._agent.remove_remote_agent(name)

    async def _poll(self, has_ended: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        began_at = loop.time()
        while not await loop.run_in_executor(self._thread, has_ended):
            waited_s = loop.time() - began_at
            await asyncio.sleep(min(waited_s / _PATIENCE, _LAST_POLL_S))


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
