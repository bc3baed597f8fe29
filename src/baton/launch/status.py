"""`baton status`: a table of a running server's workers."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from msgspec import DecodeError, Struct, field, json
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from baton.bench.client import connect, parse_base_url
from baton.core.protocol.state import QUEUED, Phase
from baton.errors import SetupError

_COLUMNS = ("worker", "role", "status", "queued", "in transit", "running", "KV held", "handoffs")


class _Blocks(Struct):
    total: int
    held: int


class _Handoffs(Struct):
    completed: int
    failed: int


class _Worker(Struct):
    """The fields of /state that the table shows. Only a healthy worker has the counts."""

    id: str
    role: str
    status: str
    healthy: bool
    problem: str | None
    version: str | None = None
    violations: list[str] = []
    requests: dict[str, int] = {}
    blocks: _Blocks | None = None
    handoffs: _Handoffs | None = None


class _Weights(Struct):
    version: str | None = None
    is_rolling: bool = False
    problem: str | None = None


class _Gateway(Struct):
    violations: list[str]
    weights: _Weights = field(default_factory=_Weights)


class _State(Struct):
    workers: list[_Worker]
    gateway: _Gateway


def print_status(url: str, key: str | None) -> bool:
    """True if there are workers, all are healthy with the same weights, and all audits pass."""
    state = asyncio.run(_fetch_state(url, key))
    workers, violations = state.workers, state.gateway.violations
    columns = [Column(name, overflow="fold") for name in _COLUMNS]  # An id must stay whole.
    table = Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
    )
    for worker in workers:
        cells = [worker.id, worker.role, worker.status, *_figures(worker)]
        table.add_row(*map(Text, cells))
    console = Console()
    console.print(table)
    for line in _describe_weights(workers, state.gateway.weights):
        console.print(Text(line), soft_wrap=True)
    problems = [
        f"{worker.id}: {problem}"
        for worker in workers
        for problem in (worker.violations if worker.healthy else [worker.problem])
    ]
    problems += [f"gateway: {violation}" for violation in violations]
    problems += filter(None, [state.gateway.weights.problem])
    if not workers:
        problems.append("There are no workers. Add one with POST /workers.")
    for problem in problems:
        console.print(Text(problem, "red"), soft_wrap=True)
    return not problems


def _describe_weights(workers: list[_Worker], weights: _Weights) -> Iterator[str]:
    for version in dict.fromkeys(worker.version for worker in workers if worker.version):
        ids = ", ".join(worker.id for worker in workers if worker.version == version)
        yield f"Weights {version}: {ids}"
    if weights.is_rolling:
        yield f"The workers are rolling to {weights.version}."


def _figures(worker: _Worker) -> list[str]:
    requests, blocks, handoffs = Counter(worker.requests), worker.blocks, worker.handoffs
    if not (blocks and handoffs):
        return []
    failed = f" ({handoffs.failed} failed)" if handoffs.failed else ""
    return [
        str(sum(requests[phase] for phase in QUEUED)),
        str(sum(requests[phase] for phase in (Phase.RECEIVING, Phase.READY, Phase.SENDING))),
        str(requests[Phase.RUNNING]),
        f"{blocks.held / blocks.total:.0%}",
        f"{handoffs.completed}{failed}",
    ]


async def _fetch_state(url: str, key: str | None) -> _State:
    async with connect(parse_base_url(url), key, None) as client:
        body = await client.get("/state")
    try:
        return json.decode(body, type=_State)
    except DecodeError as error:
        raise SetupError(f"{url} is not a Baton server.") from error
