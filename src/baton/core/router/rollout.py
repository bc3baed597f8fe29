"""Brings all workers to the cluster's version of the weights, while they go on serving.

Theory of operation

The cluster's state holds a `Target`: the version that the workers should have. At first that is
simply the version that they all started with. An update changes it in two stages.

1. Check. Every worker reads the new checkpoint beside its steps, and keeps a copy. If any worker
   objects, the operator gets its reason and nothing has changed.
2. Roll. The gateway writes the new target, with the versions that it replaces as `earlier`. A
   worker that has another version than the target reports when it is ready to reload. One worker or
   group at a time is then told to reload: it finishes its requests, exits, and starts again.

The roll is no sequence of commands that one gateway must live to finish. Every gateway compares the
target with the heartbeats, and all choose the same next worker, so any of them carries it on. When
no worker is left, a gateway empties `earlier`. If a worker cannot load the target after all, a
gateway makes the former version the target again, and the same mechanism rolls back.

A *stray* has a version that is neither the target nor an earlier one, as after a restart on files
that have changed. It gets no work, and reloads without waiting for its turn. A stray that cannot
get the target's weights is used only when no other worker is left.
"""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from baton.core.protocol.context import Context
from baton.core.protocol.events import Log, RouterEffect, UpdateEnded, UpdateWeights
from baton.core.protocol.facts import Target, Version
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Check, Reload
from baton.core.router.calls import Calls, Replies
from baton.core.router.placement import Worker
from baton.core.router.replica import Replica


class Rollout:
    def __init__(
        self,
        context: Context[RouterEffect],
        timeouts: Timeouts,
        workers: dict[str, Worker],
        replica: Replica,
        calls: Calls,
    ) -> None:
        self._context = context
        self._timeouts = timeouts
        self._workers = workers
        self._replica = replica
        self._calls = calls
        self._awaited: dict[int, Target] = {}  # the rolls that operators wait for, by their events

    @property
    def target(self) -> Target | None:
        return self._replica.state.target

    @property
    def is_rolling(self) -> bool:
        return bool((target := self.target) and target.earlier)

    @property
    def problem(self) -> str | None:
        """Says which workers have which weights, if they differ and no roll will mend that."""
        by_version: dict[str, list[str]] = {}
        for worker in self._serving():
            if worker.version and not worker.is_changing:
                by_version.setdefault(worker.version, []).append(worker.id)
        if len(by_version) < 2 or self.is_rolling:
            return None
        parts = (f"{version} on {', '.join(ids)}" for version, ids in by_version.items())
        return f"The workers have different weights: {'; '.join(parts)}."

    def begin(self, event: UpdateWeights) -> None:
        if any(isinstance(call.command, Check) for call in self._calls.open.values()):
            self._refuse(event, "This gateway is still checking another checkpoint.")
            return
        self._context.emit(Log(f"The workers are checking the weights in {event.path!r}."))
        then, timeout_s = partial(self._commit, event), self._timeouts.load_s
        self._calls.make(Check(event.path), self._serving(), timeout_s, then)

    def announce(self, target: Target) -> None:
        """Logs a change of the target, whichever gateway has made it."""
        name = target.version.name
        if not target.earlier:
            self._context.emit(Log(f"The cluster's weights are {name}."))
        elif target.problem:
            self._context.warn(f"The workers go back to the weights {name}. {target.problem}")
        else:
            self._context.emit(Log(f"The workers roll to {name}, from {target.version.path!r}."))

    def hear(self, worker: Worker) -> None:
        """Takes note of a heartbeat. A worker that reloads is expected back for a limited time."""
        update, deadline = worker.update, ("reload", worker)
        if not (update and update.phase == "reloading"):
            worker.next_version = None
            self._context.deadlines.clear(deadline)
        elif worker.next_version is None:
            worker.next_version = update.version.name
            self._context.emit(Log(f"{worker.id} drains, and then loads {worker.next_version}."))
            timeout_s = self._timeouts.update_s + self._timeouts.load_s
            self._context.after(timeout_s, deadline, lambda: self._stop_expecting(worker))
        worker.link.is_starting = worker.next_version is not None

    def advance(self) -> None:
        """Takes the next step, if any. It depends only on the target and the workers' states."""
        self._adopt()
        if not (target := self.target):
            return
        self._compare(target)
        outdated = [worker for worker in self._serving() if worker.wanted_version]
        for worker in outdated:
            if worker.is_stray:
                self._reload(worker, target)
        if target.earlier:
            self._roll(target, outdated)
        self._answer()

    def _serving(self) -> list[Worker]:
        return [w for w in self._workers.values() if w.link.is_up and not w.is_leaving]

    def _has_tried_all(self) -> bool:
        """False while a worker may be alive, and has merely not been reached yet."""
        links = (worker.link for worker in self._workers.values())
        return all(link.is_up or (link.problem and not link.was_just_up) for link in links)

    def _commit(self, event: UpdateWeights, replies: Replies) -> None:
        found: dict[str, Version] = {}
        for worker in (w for w in self._serving() if w.url in replies):
            reply = replies[worker.url]
            if not (reply and reply.version):
                cause = reply.problem if reply else "It did not answer."
                self._refuse(event, f"{worker.id} cannot take these weights. {cause}")
                return
            found[reply.version.digest] = reply.version
        if len(found) != 1:
            problem = "The workers find different weights there." if found else "No worker is up."
            self._refuse(event, problem)
            return
        (version,), old = found.values(), self.target
        hellos = [worker.link.hello for worker in self._serving() if worker.link.hello]
        # The first of the earlier versions is the one to go back to.
        former = [*old.earlier[:1] * (not old.problem), old.version] if old else []
        earlier = {own.digest: own for own in former}
        for own in (hello.version for hello in hellos if hello.version):
            earlier.setdefault(own.digest, own)
        earlier.pop(version.digest, None)
        target = self._awaited[event.id] = Target(
            id=f"{self._replica.boot_id} {event.id}",
            version=version,
            origins=frozenset(hello.origin for hello in hellos).union(old.origins if old else ()),
            earlier=tuple(earlier.values()),
        )
        self._replica.write(target)

    def _refuse(self, event: UpdateWeights, problem: str) -> None:
        self._context.warn(f"The weights in {event.path!r} are refused. {problem}")
        self._context.emit(UpdateEnded(event.id, None, problem))

    def _adopt(self) -> None:
        """If all workers agree on a version, and none is to change it, it becomes the target."""
        workers, target = self._serving(), self.target
        hellos = [worker.link.hello for worker in workers if worker.link.hello]
        if len({w.version for w in workers}) != 1 or not (version := hellos[0].version):
            return
        if target:
            self._compare(target)
            is_lost = not any(w.wanted_version and not w.has_failed_update for w in workers)
            has_all = all(worker.link.is_up for worker in self._workers.values())
            if target.earlier or target.version.digest == version.digest:
                return
            if not (is_lost and has_all):
                return
        elif not self._has_tried_all():
            return
        origins = frozenset(hello.origin for hello in hellos)
        self._replica.amend(Target(id=version.digest, version=version, origins=origins))

    def _compare(self, target: Target) -> None:
        name, earlier = target.version.name, [version.name for version in target.earlier]
        for worker in self._workers.values():
            hello, update = worker.link.hello, worker.update
            is_behind = bool(hello and hello.origin in target.origins and worker.version != name)
            has_failed = bool(update and update.phase == "failed" and update.is_for(target))
            if is_behind and has_failed and not worker.has_failed_update:
                assert update is not None
                self._context.warn(f"{worker.id} cannot load {name}. {update.problem}")
            worker.wanted_version = name if is_behind else None
            worker.is_stray = is_behind and worker.version not in earlier
            worker.has_failed_update = is_behind and has_failed

    def _roll(self, target: Target, outdated: list[Worker]) -> None:
        failed = [w for w in outdated if w.has_failed_update and not w.is_stray]
        if failed and not target.problem:
            assert failed[0].update is not None
            former, *others = target.earlier
            problem = f"{failed[0].id} cannot load the new weights. {failed[0].update.problem}"
            earlier = (target.version, *others)
            self._amend(replace(target, version=former, earlier=earlier, problem=problem))
            return
        if any(w.next_version for w in self._workers.values()) or not self._has_tried_all():
            return
        waiting = [w for w in outdated if not w.has_failed_update and not w.is_terminating]
        if waiting:
            self._reload(min(waiting, key=self._turns().__getitem__), target)
        elif self._serving():
            self._amend(replace(target, earlier=()))

    def _amend(self, target: Target) -> None:
        self._replica.amend(target)
        self._compare(target)

    def _turns(self) -> dict[Worker, tuple[float, bool]]:
        """The roles take turns, so that each version has both roles for most of the roll."""
        workers = sorted(self._workers.values(), key=lambda worker: (worker.id, worker.url))
        totals, seen = Counter(worker.role for worker in workers), Counter[str]()
        turns = {}
        for worker in workers:
            turns[worker] = (seen[worker.role] + 0.5) / totals[worker.role], worker.role == "decode"
            seen[worker.role] += 1
        return turns

    def _reload(self, worker: Worker, target: Target) -> None:
        """The order is repeated until a heartbeat shows that it has arrived."""
        members = [m for m in worker.find_group(self._serving()) if m.wanted_version]
        if all(m.update and m.update.phase == "ready" and m.update.is_for(target) for m in members):
            for member in members:
                self._context.send(member.url, Reload(target.version.digest))

    def _stop_expecting(self, worker: Worker) -> None:
        worker.next_version, worker.link.is_starting = None, False
        self._context.warn(f"{worker.id} has not come back with new weights.")

    def _answer(self) -> None:
        target = self.target
        assert target is not None
        for id, awaited in list(self._awaited.items()):
            if target.id != awaited.id:
                problem: str | None = "Another update has taken its place."
            elif target.earlier:
                continue
            else:
                problem = target.problem
            del self._awaited[id]
            self._context.emit(UpdateEnded(id, None if problem else target.version, problem))
