"""Carries out an engine's steps and copies, each kind on a thread of its own."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from baton.core.engine import Engine
from baton.core.events import CopyDone, Effect, Launch, SendKV, StepDone, WriteKV
from baton.core.messages import Hello, Role
from baton.runner.runner import Runner
from baton.server.driver import Driver
from baton.settings import Settings
from baton.transport.link import TcpLink


class EngineShell:
    def __init__(
        self, role: Role, hello: Hello, settings: Settings, runner: Runner, step_thread: Executor
    ) -> None:
        self.engine = Engine(role, runner.limits, settings.timeouts, runner.pool.bytes_per_token)
        self.driver = Driver(self.engine, hello, settings, self._perform)
        self._runner = runner
        self._step_thread = step_thread
        self._copy_thread = ThreadPoolExecutor(1, "copy")
        self._loop = asyncio.get_running_loop()
        self._sends: set[asyncio.Task[None]] = set()

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Launch():
                self._step_thread.submit(self._work, effect)
            case WriteKV():
                self._copy_thread.submit(self._work, effect)
            case SendKV():
                self._spawn(self._send(effect))

    def _work(self, effect: Launch | WriteKV) -> None:
        """On a thread. It reports from there, so that reports keep the order of the work."""
        done: StepDone | CopyDone
        try:
            if isinstance(effect, Launch):
                began_at = time.monotonic()
                results = self._runner.run(effect.step)
                done = StepDone(results, time.monotonic() - began_at)
            else:
                assert isinstance(effect.payload, memoryview)
                chunk, done = effect.chunk, CopyDone(effect.id)
                self._runner.pool.write(effect.blocks, chunk.start, chunk.end, effect.payload)
        except Exception as error:
            self._loop.call_soon_threadsafe(self.driver.crash, error)
        else:
            self._loop.call_soon_threadsafe(self.driver.feed, done)

    async def _send(self, effect: SendKV) -> None:
        chunk, read = effect.chunk, self._runner.pool.read
        try:
            payload = await self._loop.run_in_executor(
                self._copy_thread, read, effect.blocks, chunk.start, chunk.end
            )
            if isinstance(link := self.driver.links.get(effect.link), TcpLink):
                await link.send_kv(chunk, payload)
        except Exception as error:
            self.driver.crash(error)
        else:
            self.driver.feed(CopyDone(effect.id))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._sends.add(task)
        task.add_done_callback(self._sends.discard)
