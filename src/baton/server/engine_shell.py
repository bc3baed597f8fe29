"""Carries out an engine's steps, copies and preparations, each kind on threads of its own."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any, assert_never

import torch
from llguidance import LLTokenizer

from baton.core.engine.engine import Engine
from baton.core.engine.preparation import MAX_COMPILING
from baton.core.protocol.events import (
    AbandonStep,
    AdapterLoaded,
    CheckStep,
    CheckWeights,
    CloseReader,
    CompileGrammar,
    ConnectGroup,
    CopyDone,
    DropGrammar,
    EngineEffect,
    ExpectReads,
    GrammarCompiled,
    GroupConnected,
    Launch,
    LoadAdapter,
    OpenReader,
    ReadKV,
    RestoreKV,
    StepDone,
    StepStalled,
    StoreKV,
    Trace,
)
from baton.core.protocol.messages import Hello, Role, Update
from baton.core.protocol.step import Result, Step
from baton.errors import SetupError
from baton.runner.grammars import compile_grammar
from baton.runner.paged import PendingStep
from baton.runner.ranks.blame import BusyClock
from baton.runner.ranks.collectives import RankLost
from baton.runner.ranks.exchange import MemberLost
from baton.runner.ranks.group import Group
from baton.runner.runner import Runner
from baton.server.driver import EngineDriver
from baton.server.membership import Membership
from baton.server.tracing import Tracing
from baton.server.transfers import Transfers
from baton.server.versions import Versions
from baton.settings import Settings

log = logging.getLogger(__name__)


class EngineShell:
    """Threads report from where they work, so that reports keep the order of the work."""

    def __init__(
        self,
        role: Role,
        hello: Hello,
        settings: Settings,
        runner: Runner,
        vocabulary: Callable[[], LLTokenizer],
        step_thread: Executor,
        group: Group | None,
        transfers: Transfers,
        membership: Membership | None,
        versions: Versions,
        failed_update: Update | None,
        tracing: Tracing,
    ) -> None:
        self.engine = Engine(
            role,
            runner.limits,
            settings.timeouts,
            runner.kv_bytes_per_token,
            pool_description=transfers.description,
            hello=hello,
            failed_update=failed_update,
        )
        self.driver = EngineDriver(
            self.engine,
            hello,
            settings,
            self._perform,
            explain_stall=group.blame if group else None,
        )
        transfers.report_to(self.driver.feed)
        self._transfers = transfers
        self._runner = runner
        self._versions = versions
        self._tracing = tracing
        self._vocabulary = vocabulary
        self._group = group
        self._membership = membership
        self._clock = group.step_clock if group else BusyClock()
        self._has_lost_member = False
        self._step_thread = step_thread
        self._copy_thread = ThreadPoolExecutor(1, "copy")
        self._grammar_threads = ThreadPoolExecutor(MAX_COMPILING, "grammar")
        self._adapter_threads = ThreadPoolExecutor(runner.limits.max_loras, "adapter")
        # While this thread waits for a step, the step thread can begin the next.
        overlaps_steps = runner.runs_ahead or settings.pipeline_parallel_size > 1
        self._wait_thread = ThreadPoolExecutor(1, "wait") if overlaps_steps else None
        self._begun: dict[int, tuple[PendingStep[list[Result]], float]] = {}  # with their times
        self._finished_at = 0.0  # the last step
        self._loop = asyncio.get_running_loop()
        self._abandoned: set[int] = set()  # ids of steps in flight
        if group:
            failure = asyncio.wrap_future(group.failure)
            failure.add_done_callback(lambda _: self.driver.stop(failure.result()))
        if membership:
            self.driver.feed(membership.joining)

    def _perform(self, effect: EngineEffect) -> None:
        match effect:
            case Launch():
                self._step_thread.submit(self._guard, self._begin, effect.step)
            case AbandonStep():
                self._abandoned.add(effect.id)
            case ConnectGroup():
                self._step_thread.submit(self._guard, self._connect, effect.store)
            case CheckStep():
                is_busy = self._clock.busy_s > 0 or (self._group and self._group.has_busy_follower)
                self._loop.call_soon(self.driver.feed, StepStalled(not is_busy, effect.id))
            case StoreKV() | RestoreKV():
                self._copy_thread.submit(self._guard, self._copy, effect)
            case ExpectReads() | OpenReader() | ReadKV() | CloseReader():
                self._transfers.perform(effect)
            case CompileGrammar():
                self._grammar_threads.submit(self._guard, self._compile, effect.grammar)
            case DropGrammar():
                self._step_thread.submit(self._runner.grammars.compiled.pop, effect.grammar)
            case LoadAdapter():
                self._adapter_threads.submit(self._guard, self._load_adapter, effect)
            case CheckWeights():
                checked = asyncio.wrap_future(self._versions.check(effect))
                checked.add_done_callback(lambda _: self.driver.feed(checked.result()))
            case Trace():
                self._tracing.record(effect)
            case _:
                assert_never(effect)

    def _connect(self, store: str) -> None:
        assert self._membership is not None
        try:
            with self._clock.running():
                self._runner.join_exchange(store, self._membership.host, self._clock)
        except MemberLost as error:
            problem = f"It cannot connect the collectives of its group: {error}"
            self._loop.call_soon_threadsafe(self.driver.stop, problem)
        else:
            self._loop.call_soon_threadsafe(self.driver.feed, GroupConnected())

    def _begin(self, step: Step) -> None:
        if self._has_lost_member:
            return  # The step before this one will never end.
        if self._runner.runs_ahead and not self._runner.may_run_ahead(step):
            for id in list(self._begun):  # Their tokens need not wait for this step's drafts.
                self._finish(id)
        began_at = time.monotonic()
        with self._clock.running():
            pending = self._runner.begin(step, lambda: step.id in self._abandoned)
        self._begun[step.id] = pending, began_at
        if self._wait_thread:
            self._wait_thread.submit(self._guard, self._wait, step.id, pending)
        else:
            self._finish(step.id)

    def _wait(self, id: int, pending: PendingStep[list[Result]]) -> None:
        pending.wait()
        self._step_thread.submit(self._guard, self._finish, id)

    def _finish(self, id: int) -> None:
        if id not in self._begun:
            return  # The next step needed its tokens, and has finished it already.
        pending, began_at = self._begun.pop(id)
        with self._clock.running():
            results = pending.finish()
            withheld_s = self._runner.end_step()
        if self._runner.runs_ahead:  # The device began this step only when the last one had ended.
            began_at = max(began_at, self._finished_at)
        self._finished_at = time.monotonic()
        duration_s = self._finished_at - began_at
        done = StepDone(results, duration_s, core_share=max(0.01, 1 - withheld_s / duration_s))
        self._loop.call_soon_threadsafe(self._end_step, id, done)

    def _end_step(self, id: int, done: StepDone) -> None:
        """This runs on the event loop, so no AbandonStep for the step can come after it."""
        if id in self._abandoned:
            done = StepDone(done.results, 0.0)
        self._abandoned.discard(id)
        self.driver.feed(done)

    def _compile(self, grammar: str) -> None:
        compiled = {grammar: compile_grammar(self._vocabulary(), grammar)}
        # Going through the step thread orders this after any DropGrammar for the same text.
        self._step_thread.submit(self._runner.grammars.compiled.update, compiled)
        self._loop.call_soon_threadsafe(self.driver.feed, GrammarCompiled(grammar))

    def _load_adapter(self, load: LoadAdapter) -> None:
        loaded = AdapterLoaded(load.slot)
        try:
            self._runner.load_adapter(load.slot, load.adapter)
        except (SetupError, MemoryError, torch.OutOfMemoryError) as error:
            log.warning(f"Cannot run the adapter {load.adapter.name}: {error}")
            loaded = AdapterLoaded(load.slot, has_failed=True)
        self._loop.call_soon_threadsafe(self.driver.feed, loaded)

    def _copy(self, effect: StoreKV | RestoreKV) -> None:
        with self._group.copy_clock.running() if self._group else nullcontext():
            self._runner.pool.copy(effect)
        if self._group:
            self._group.call_all(effect)
        self._loop.call_soon_threadsafe(self.driver.feed, CopyDone(effect.id))

    def _guard(self, work: Callable[..., Any], *arguments: Any) -> None:
        """Do work on a thread, and stop the worker if it fails."""
        try:
            work(*arguments)
        except MemberLost as error:
            log.warning(f"An exchange with its group has failed: {error}")
            self._has_lost_member = True
            self._loop.call_soon_threadsafe(self.driver.feed, StepStalled(is_waiting=True))
        except RankLost as error:
            assert self._group is not None
            self._group.explain(error)
        except Exception as error:
            where = f" in {self._group.shard}" if self._group else ""
            self._loop.call_soon_threadsafe(self.driver.crash, error, where)
