"""Keeps a router's list of workers: those given to it, found by DNS, or added by an operator.

A worker that leaves gets no new work, and its streams move elsewhere after the shutdown timeout.
It is then taken off the list, unless DNS still names it. Such a worker stays listed as drained, so
that the router notices when a new process takes its address.
"""

from collections.abc import Callable

from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    AddWorker,
    Discovered,
    Log,
    RemoveWorker,
    RouterEffect,
    WorkerRemoved,
)
from baton.core.protocol.facts import Listing
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.links import Links
from baton.core.router.placement import Source, Worker
from baton.core.router.replica import Replica
from baton.core.router.streams import Streams


class Roster:
    def __init__(
        self,
        context: Context[RouterEffect],
        timeouts: Timeouts,
        workers: dict[str, Worker],
        links: Links,
        streams: Streams,
        replica: Replica,
        on_removed: Callable[[Worker], None],
    ) -> None:
        self._context = context
        self._timeouts = timeouts
        self._workers = workers
        self._links = links
        self._streams = streams
        self._replica = replica
        self._on_removed = on_removed

    def add(self, event: AddWorker) -> None:
        source: Source = "operator" if event.by_operator else "given"
        worker = self._workers.get(event.url) or self._list(event, source)
        for member in self._group_of(worker):
            self._keep(member)
            if event.by_operator:
                is_found = member.source == "dns"
                self._replica.write(Listing(member.url, "kept" if is_found else "added"))

    def remove(self, event: RemoveWorker) -> None:
        if not (worker := self._workers.get(event.url)):
            return
        for member in [worker] if event.has_moved else self._group_of(worker):
            self._begin_leaving(member)
            if not event.has_moved:
                self._replica.write(Listing(member.url, "drained", member.boot_id))

    def discover(self, event: Discovered, *, obeys_drains: bool) -> None:
        """Follows DNS. Gateways obey an operator's drain; a worker's own front end does not."""
        for url, role in event.roles.items():
            if not (worker := self._workers.get(url)):
                self._context.emit(Log(f"DNS names a new worker at {url}."))
                self._list(AddWorker(url, role), "dns")
            elif worker.source == "stale":
                worker.source = "dns"
                if obeys_drains:
                    self.check_boot(worker)
                else:
                    self._keep(worker)
        for worker in self._workers.values():
            if worker.source == "dns" and worker.url not in event.roles:
                self._context.emit(Log(f"DNS no longer names {worker.link.title}."))
                worker.source = "stale"
                self._begin_leaving(worker)

    def follow(self, listing: Listing) -> None:
        """An operator has changed the list, through this gateway or another."""
        listed = self._workers.get(listing.url)
        if listing.state == "drained":
            for worker in self._workers.values():
                is_meant = bool(listing.boot_id) and worker.boot_id == listing.boot_id
                if is_meant or (worker is listed and worker.source == "operator"):
                    self._begin_leaving(worker)
            if listed and listed.link.is_up:
                self.check_boot(listed)
        elif listed and (listed.source != "stale" or listing.state == "added"):
            listed.source = "operator" if listed.source == "stale" else listed.source
            self._keep(listed)
        elif listing.state == "added":
            self._context.emit(Log(f"An operator has added the worker at {listing.url}."))
            self._list(AddWorker(listing.url, "decode"), "operator")

    def check_boot(self, worker: Worker) -> None:
        """The process at a worker's address may have been drained before this router knew it."""
        listings = self._replica.state.facts(Listing)
        if any(own.boot_id and own.boot_id == worker.boot_id for own in listings):
            self._begin_leaving(worker)
        elif worker.source == "dns":
            self._keep(worker)
        elif not worker.is_leaving and any(
            own.url == worker.url and own.state == "drained" for own in listings
        ):
            # This gateway uses a new process there, so the others should list it again too.
            self._replica.amend(Listing(worker.url, "added"))

    def release_idle(self) -> None:
        for worker in [w for w in self._workers.values() if w.is_leaving]:
            leaving = (member for member in self._group_of(worker) if member.is_leaving)
            if not any(member.attempts or member.prefills for member in leaving):
                self._release(worker)

    def _group_of(self, worker: Worker) -> list[Worker]:
        return worker.find_group(self._workers.values())

    def _list(self, event: AddWorker, source: Source) -> Worker:
        link = self._links.want(event.url)
        link.is_starting = event.supervised
        worker = Worker(link, event.role, event.id, event.supervised, event.group, source)
        self._workers[event.url] = worker
        return worker

    def _keep(self, worker: Worker) -> None:
        if worker.is_leaving:
            self._context.emit(Log(f"{worker.id} takes work again."))
        worker.is_leaving = worker.is_drained = False
        self._context.deadlines.clear(("removal", worker))

    def _begin_leaving(self, worker: Worker) -> None:
        if not worker.is_leaving:
            worker.is_leaving = True
            timeout_s = self._timeouts.shutdown_s
            self._context.emit(
                Log(f"{worker.id} gets no new work, and drains for {timeout_s:g} s.")
            )
            self._context.after(timeout_s, ("removal", worker), lambda: self._release(worker))

    def _release(self, worker: Worker) -> None:
        if not worker.is_drained:
            worker.is_drained = True
            self._context.emit(Log(f"{worker.id} is drained."))
            self._context.deadlines.clear(("removal", worker))
            self._streams.move_off(worker, blame=False)
        if worker.source != "dns":
            del self._workers[worker.url]
            self._links.forget(worker.link)
            self._on_removed(worker)
            self._context.emit(WorkerRemoved(worker.url))
