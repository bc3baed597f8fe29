"""Tries grammars in another process.

A long chain of references overflows llguidance's stack, and some short patterns compile for
minutes. Neither can be caught or interrupted, so neither may happen in a server. This file is also
that other process's program, and imports nothing of Baton's so that it starts at once.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_S = 2  # of CPU time, so that a busy machine gives the same verdict

_STACK_BYTES = 1 << 20  # less than a worker's thread has, so that what passes here fits there
_NUM_REMEMBERED = 128


class GrammarTrials:
    """The process starts with the first grammar, and ends when its input closes."""

    def __init__(self, vocabulary: Callable[[], tuple[Any, ...]]) -> None:
        self.find_problem = lru_cache(_NUM_REMEMBERED)(self._find_problem)
        self._try_once = lru_cache(_NUM_REMEMBERED)(self._try)
        self._vocabulary = vocabulary  # LLTokenizer's arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def _find_problem(self, grammar: str) -> str:
        """Why it cannot be enforced; empty if it can."""
        with self._lock:
            return self._try_once(grammar)  # It may have been tried while we waited.

    def _try(self, grammar: str) -> str:
        lines: list[Any] = [grammar]
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", __file__, str(MAX_COMPILE_S)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            weakref.finalize(self, _end, self._process)
            lines.insert(0, self._vocabulary())
        assert self._process.stdin and self._process.stdout
        self._process.stdin.writelines(map(_line, lines))
        self._process.stdin.flush()
        return str(json.loads(self._process.stdout.readline()))


def _end(process: "subprocess.Popen[bytes]") -> None:
    with process, suppress(ProcessLookupError):
        process.kill()


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _serve(limit_s: float) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    vocabulary = LLTokenizer(*json.loads(sys.stdin.buffer.readline()))
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(_line(_try_in_fork(vocabulary, json.loads(line), limit_s)))
        sys.stdout.buffer.flush()


def _try_in_fork(vocabulary: LLTokenizer, grammar: str, limit_s: float) -> str:
    """A fork, so that a crash does not cost the vocabulary, which is slow to build."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:

        def report() -> None:
            os.write(writing, _compile(vocabulary, grammar).encode())
            os._exit(0)

        os.close(sys.stderr.fileno())  # A panic would print the grammar into the server's log.
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        thread = threading.Thread(target=report)
        thread.start()
        thread.join()
        os._exit(1)
    os.close(writing)
    with open(reading, encoding="utf-8") as pipe:
        problem = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == -signal.SIGPROF:
        return f"it takes more than {limit_s:g} s to compile"
    return "its references or rules are nested too deeply" if status else problem


def _compile(vocabulary: LLTokenizer, grammar: str) -> str:
    # llguidance reports errors in its state, and some only once it needs the first mask.
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    matcher.compute_bitmask()
    problem = matcher.get_error().strip().partition("\n")[0]
    if problem == "NoExtensionBias":
        return "no text satisfies it"
    return problem[:300]


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The server may be killed during a trial.
    _serve(float(sys.argv[1]))
