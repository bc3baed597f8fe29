"""Test-compiles each new grammar in a subprocess, before any worker compiles it.

A long chain of references overflows llguidance's stack, and some short patterns compile for
minutes. Neither can be caught or interrupted, so neither may happen in a server process.

A new grammar first gets a short trial, which nearly all pass. One that needs more time moves to the
queue of a second process, so slow grammars delay a quick one only by their short trials.
"""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.api.errors import ApiError
from baton.api.lane import Lane

log = logging.getLogger(__name__)

# Both limits are in CPU time, so that the verdict does not depend on the machine's load.
SHORT_TRIAL_S = 0.1
MAX_COMPILE_S = 2

FROZEN_AFTER_S = 20
"""The wall time that a process gets for an answer, which may include building its vocabulary."""

_NUM_TRIES = 2
_MAX_PENDING = 1024
_NUM_REMEMBERED = 4096
_PROGRAM = Path(__file__).with_name("trial_process.py")

Vocabulary = Callable[[], tuple[Any, ...]]  # gives LLTokenizer's arguments


class GrammarTrials:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._stages = [_Stage(vocabulary, limit_s) for limit_s in (SHORT_TRIAL_S, MAX_COMPILE_S)]

    async def find_problem(self, grammar: str) -> str:
        """Why the grammar cannot be enforced, or "" if it can. A cancelled call is dequeued."""
        for stage in self._stages:
            if (problem := await stage.judge(grammar)) is not None:
                return problem
        return f"it takes more than {MAX_COMPILE_S:g} s to compile"


class _Stage:
    """Runs trials under one limit of CPU time. Its subprocess starts at the first trial."""

    def __init__(self, vocabulary: Vocabulary, limit_s: float) -> None:
        self._vocabulary = vocabulary
        self._limit_s = limit_s
        self._lane = Lane("trial", 1, _MAX_PENDING)
        self._process: _Process | None = None
        self._verdicts: OrderedDict[bytes, str | None] = OrderedDict()  # by the grammar's digest
        self._verdicts_lock = threading.Lock()

    async def judge(self, grammar: str) -> str | None:
        """The grammar's problem, "" if it has none, or None if it needs more time."""
        digest = hashlib.sha256(grammar.encode()).digest()
        with suppress(KeyError):
            return self._recall(digest)
        return await self._lane.run(lambda: self._judge(digest, grammar))

    def _recall(self, digest: bytes) -> str | None:
        with self._verdicts_lock:
            self._verdicts.move_to_end(digest)
            return self._verdicts[digest]

    def _judge(self, digest: bytes, grammar: str) -> str | None:
        with suppress(KeyError):
            return self._recall(digest)  # An earlier call in the queue may have tried this grammar.
        verdict = self._try(grammar)
        with self._verdicts_lock:
            self._verdicts[digest] = verdict
            if len(self._verdicts) > _NUM_REMEMBERED:
                self._verdicts.popitem(last=False)
        return verdict

    def _try(self, grammar: str) -> str | None:
        for _ in range(_NUM_TRIES):
            try:
                if self._process:
                    return self._process.ask(grammar)
                self._process = _Process(self._limit_s)
                return self._process.ask(self._vocabulary(), grammar)
            except (OSError, EOFError):
                log.warning("The process that tries grammars froze or died, and is replaced.")
                if self._process:
                    self._process.end()
                    self._process = None
        problem = "The grammar could not be checked: the process that tries it froze or died twice."
        raise ApiError(503, problem, code="unavailable")


class _Process:
    def __init__(self, limit_s: float) -> None:
        command = [sys.executable, "-P", str(_PROGRAM), str(limit_s)]
        self._popen = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.end = weakref.finalize(self, _end, self._popen)

    def ask(self, *values: Any) -> str | None:
        """Raises OSError or EOFError if the process dies, or is killed for taking too long."""
        assert self._popen.stdin and self._popen.stdout
        watchdog = threading.Timer(FROZEN_AFTER_S, _kill, [self._popen])
        watchdog.daemon = True
        watchdog.start()
        try:
            self._popen.stdin.writelines(map(_line, values))
            self._popen.stdin.flush()
            answer = self._popen.stdout.readline()
        finally:
            watchdog.cancel()
        if not answer.endswith(b"\n"):
            raise EOFError
        verdict: str | None = json.loads(answer)
        return verdict


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """Kills the whole group, because the process compiles in a fork."""
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a zombie.
        os.killpg(process.pid, signal.SIGKILL)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        _kill(process)


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
