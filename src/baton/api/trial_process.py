"""The subprocess that test-compiles grammars. It imports nothing of Baton's, to start quickly.

Its argument is the CPU time that a grammar may take. Its input is lines of JSON: LLTokenizer's
arguments, and then grammars. It answers each grammar with a line of JSON: why the grammar cannot be
enforced, "" if it can, or null if the time ran out. It ends when its input closes.
"""

import json
import os
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 1 << 20  # less than a worker's thread has, so an accepted grammar fits there too


def _serve(limit_s: float) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    if not (first := sys.stdin.buffer.readline()).endswith(b"\n"):
        return  # The server exited before it had sent the vocabulary.
    vocabulary = LLTokenizer(*json.loads(first))
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        print(json.dumps(_try_in_fork(vocabulary, json.loads(line), limit_s)), flush=True)


def _try_in_fork(vocabulary: LLTokenizer, grammar: str, limit_s: float) -> str | None:
    """Compiles in a fork, so that a crash does not lose the vocabulary, which is slow to build."""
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
        return None
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        # A kill from outside says nothing about the grammar, so the server tries again.
        sys.exit(1)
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
