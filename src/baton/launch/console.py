"""What a person sees while a server starts."""

import logging

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)


class Loading:
    """Shows weights loading: as bars on a terminal, and elsewhere as log lines at 50% and 100%."""

    def __init__(self, ids: list[str]) -> None:
        console = Console(stderr=True)
        self._bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {id: self._bars.add_task(id, total=None) for id in ids}
        self._halves = dict.fromkeys(ids, 0)

    def __enter__(self) -> "Loading":
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def update(self, id: str, fraction: float) -> None:
        self._bars.update(self._tasks[id], total=1, completed=fraction)
        if self._bars.disable and (halves := int(2 * fraction)) > self._halves[id]:
            self._halves[id] = halves
            log.info(f"{id} has loaded {50 * halves}% of the weights.")


def announce(url: str, model: str, *, needs_key: bool) -> None:
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' if needs_key else ""
    body = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}'
    curl = f"curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'"
    print(f"\nBaton is serving {model} at {url}/v1. Try:\n\n  {curl}\n")
    print(f"The dashboard is at {url}/\n", flush=True)
