"""Follows each worker on its way to the cluster's weights. `rollout.py` says whose turn it is."""

from collections.abc import Callable

from baton.core.protocol.context import Context
from baton.core.protocol.events import Log, RouterEffect
from baton.core.protocol.facts import Target
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Reload
from baton.core.router.placement import Worker

MAX_LOAD_TRIES = 3
"""A worker that is killed while it loads reports nothing. It just returns without the weights."""


class Reloads:
    def __init__(
        self,
        context: Context[RouterEffect],
        timeouts: Timeouts,
        workers: dict[str, Worker],
        on_reloading: Callable[[Worker], None],
    ) -> None:
        self.timeout_s = timeouts.update_s + timeouts.load_s
        self._context = context
        self._workers = workers
        self._on_reloading = on_reloading

    def hear(self, worker: Worker, target: Target | None) -> None:
        """Takes note of a heartbeat. A member of a group is back only once the group has formed."""
        update, beat, awaited = worker.update, worker.link.heartbeat, worker.next_version
        assert beat is not None
        if update and update.phase == "reloading":
            if awaited != update.version.name:
                self.expect(worker, update.version.name)
                self._context.emit(
                    Log(f"{worker.id} drains, and then loads {worker.next_version}.")
                )
                self._on_reloading(worker)
        elif awaited:
            is_wanted = target is not None and awaited == target.version.name
            group = worker.find_group(self._workers.values())
            can_form = all(own.version == awaited or own.next_version == awaited for own in group)
            if is_wanted and awaited == worker.version and beat.status == "starting" and can_form:
                return
            self._stop_expecting(worker)
            worker.num_lost_loads += is_wanted and awaited != worker.version

    def expect(self, worker: Worker, version: str) -> None:
        """For a limited time, requests may wait for the worker, and its absence is not logged."""
        worker.next_version, worker.link.is_starting = version, True

        def give_up() -> None:
            self._stop_expecting(worker)
            worker.num_lost_loads = MAX_LOAD_TRIES
            self._context.warn(f"{worker.id} has not come back with the weights {version}.")

        self._context.after(self.timeout_s, ("reload", worker), give_up)

    def compare(self, target: Target) -> None:
        """Compares each worker's version with the target. If one member fails, its group fails."""
        name, earlier = target.version.name, [version.name for version in target.earlier]
        workers = self._workers.values()
        for worker in workers:
            hello = worker.link.hello
            is_behind = bool(hello and hello.origin in target.origins and worker.version != name)
            worker.wanted_version = name if is_behind else None
            worker.is_stray = is_behind and worker.version not in earlier
            if hello and not is_behind and not worker.next_version:
                worker.num_lost_loads = 0
        for worker in workers:
            members = worker.find_group(workers) if worker.wanted_version else []
            found = (_find_problem(member, target) for member in members if member.wanted_version)
            problem = next(filter(None, found), None)
            if problem and not worker.load_problem:
                self._context.warn(f"{worker.id} cannot load {name}. {problem}")
            worker.load_problem = problem

    def find_ready(self, worker: Worker, target: Target) -> list[Worker]:
        """The members of the worker's group that have to reload, once all of them are ready."""
        members = [m for m in worker.find_group(self._workers.values()) if m.wanted_version]
        return members if all(_is_ready(member, target) for member in members) else []

    def order(self, worker: Worker, target: Target) -> None:
        """The caller repeats this until a heartbeat shows that the order has arrived."""
        for member in self.find_ready(worker, target):
            self._context.send(member.url, Reload(target.version.digest))

    def _stop_expecting(self, worker: Worker) -> None:
        worker.next_version, worker.link.is_starting = None, False
        self._context.deadlines.clear(("reload", worker))


def _is_ready(worker: Worker, target: Target) -> bool:
    update = worker.update
    is_willing = bool(update and update.phase == "ready" and update.is_for(target))
    return is_willing and worker.link.is_up and not worker.load_problem


def _find_problem(worker: Worker, target: Target) -> str | None:
    if (update := worker.update) and update.phase == "failed" and update.is_for(target):
        return update.problem
    if worker.num_lost_loads >= MAX_LOAD_TRIES:
        return "It dies or hangs while it loads them, perhaps for lack of memory."
    return None
