"""`baton status`: a table of a running server's workers."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from baton.errors import SetupError

_COLUMNS = ("worker", "role", "status", "waiting", "loading", "running", "KV held", "handoffs")


def print_status(url: str, key: str | None) -> bool:
    """True if there are workers, every one is healthy, and all books add up."""
    workers, violations = _fetch_state(url, key)
    columns = [Column(name, overflow="fold") for name in _COLUMNS]  # An id must stay whole.
    table = Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0)
    )
    for worker in workers:
        status = worker["status"] if worker["healthy"] else "down"
        table.add_row(*map(Text, [worker["id"], worker["role"], status, *_figures(worker)]))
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
    blocks, handoffs = worker["blocks"], worker["handoffs"]
    failed = f" ({handoffs['failed']} failed)" if handoffs["failed"] else ""
    return [
        str(worker["requests"]["waiting"]),
        str(handoffs["open"]),
        str(worker["requests"]["running"]),
        f"{blocks['held'] / blocks['total']:.0%}",
        f"{handoffs['completed']}{failed}",
    ]


def _fetch_state(url: str, key: str | None) -> tuple[list[dict[str, Any]], list[str]]:
    """The workers, and the gateway's own violations."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        request = urllib.request.Request(f"{url}/state", headers=headers)
        with urllib.request.urlopen(request, timeout=5) as response:
            state = json.load(response)
        return list(state["workers"]), list(state["gateway"]["violations"])
    except urllib.error.HTTPError as error:
        hint = " Pass --api-key." if error.code == 401 else ""
        raise SetupError(f"{url}/state answered {error.code} {error.reason}.{hint}") from error
    except OSError as error:
        raise SetupError(f"Cannot reach {url}: {getattr(error, 'reason', error)}.") from error
    except (ValueError, KeyError, TypeError, http.client.HTTPException) as error:
        raise SetupError(f"{url} is not a Baton server.") from error
