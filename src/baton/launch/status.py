"""`baton status`: a table of a running server's workers."""

import asyncio
import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from baton.bench.client import connect, parse_base_url
from baton.core.engine.request import QUEUED
from baton.errors import SetupError

_COLUMNS = ("worker", "role", "status", "queued", "in transit", "running", "KV held", "handoffs")


def print_status(url: str, key: str | None) -> bool:
    """True if there are workers, every one is healthy, and all books add up."""
    workers, violations = asyncio.run(_fetch_state(url, key))
    columns = [Column(name, overflow="fold") for name in _COLUMNS]  # An id must stay whole.
    table = Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
    )
    for worker in workers:
        cells = [worker["id"], worker["role"], worker["status"], *_figures(worker)]
        table.add_row(*map(Text, cells))
    console = Console()
    console.print(table)
    problems = [
        f"{worker['id']}: {problem}"
        for worker in workers
        for problem in (worker["violations"] if worker["healthy"] else [worker["problem"]])
    ]
    problems += [f"gateway: {violation}" for violation in violations]
    if not workers:
        problems.append("There are no workers. Add one with POST /workers.")
    for problem in problems:
        console.print(Text(problem, "red"), soft_wrap=True)
    return not problems


def _figures(worker: dict[str, Any]) -> list[str]:
    if not worker["healthy"]:
        return []
    requests, blocks, handoffs = worker["requests"], worker["blocks"], worker["handoffs"]
    failed = f" ({handoffs['failed']} failed)" if handoffs["failed"] else ""
    return [
        str(sum(requests.get(phase, 0) for phase in QUEUED)),
        str(requests["receiving"] + requests["ready"] + requests["sending"]),
        str(requests["running"]),
        f"{blocks['held'] / blocks['total']:.0%}",
        f"{handoffs['completed']}{failed}",
    ]


async def _fetch_state(url: str, key: str | None) -> tuple[list[dict[str, Any]], list[str]]:
    """The workers, and the gateway's own violations."""
    async with connect(parse_base_url(url), key, None) as client:
        body = await client.get("/state")
    try:
        state = json.loads(body)
        return list(state["workers"]), list(state["gateway"]["violations"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{url} is not a Baton server.") from error
