"""Runs simulations on all cores."""

import gc
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import Progress

from baton.errors import SetupError
from baton.system import die_with_parent

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_work: Callable[[Any], Any]  # in a child; it may be large, so it is not sent with each task


@contextmanager
def simulate_each(
    work: Callable[[_Task], _Result], tasks: Sequence[_Task], num_processes: int | None
) -> Iterator[Iterator[_Result]]:
    """The results in order, under a progress bar. Leaving ends the work that remains."""
    console, others = Console(stderr=True), multiprocessing.active_children()
    with ProcessPoolExecutor(num_processes, initializer=_begin, initargs=(work,)) as pool:
        try:
            # Not `map`, which cancels its futures: a pool that breaks meanwhile can hang on them.
            futures = [pool.submit(_run, task) for task in tasks]
            with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                yield (future.result() for future in bar.track(futures, description="Simulating"))
        except BrokenProcessPool as error:
            problem = "A simulating process died. If memory is short, lower --jobs."
            raise SetupError(problem) from error
        finally:
            for child in set(multiprocessing.active_children()).difference(others):
                child.kill()


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # Collecting the parent's garbage could join threads that a fork does not have.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    die_with_parent()


def _run(task: object) -> Any:
    return _work(task)
