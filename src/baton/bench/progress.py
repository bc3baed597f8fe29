"""Shows how far a run has come: a bar on a terminal, and a line now and then elsewhere."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from baton.bench.load import Load
from baton.bench.workloads import Workload

_REDRAW_S = 1.0  # Redraws are rare, since the server may need this core.
_LINE_S = 10.0


@asynccontextmanager
async def showing_progress(workload: Workload, load: Load) -> AsyncIterator[None]:
    task = asyncio.create_task(_show(workload, load))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _show(workload: Workload, load: Load) -> None:
    """Runs until it is cancelled."""
    console, total = Console(stderr=True), len(workload.requests)
    began_at = time.monotonic()

    def status() -> str:
        num_ended, num_failed = len(load.samples), sum(bool(s.error) for s in load.samples)
        failed = f", {num_failed} failed" if num_failed else ""
        return f"{num_ended}/{total} ended, {load.num_sent - num_ended} in flight{failed}"

    while not console.is_terminal:
        await asyncio.sleep(_LINE_S)
        elapsed_s = time.monotonic() - began_at
        print(f"{workload.name}: {status()} after {elapsed_s:.0f} s", file=sys.stderr)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(workload.name, total=total, status="")
        while True:
            bar.update(task, completed=len(load.samples), status=status(), refresh=True)
            await asyncio.sleep(_REDRAW_S)
