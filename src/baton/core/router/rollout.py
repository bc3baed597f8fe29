"""Brings all workers to the cluster's version of the weights, while they go on serving.

Theory of operation

The cluster's state holds a `Target`: the version that the workers should have. At first that is
simply the version that they all started with. An update changes it in two stages.

1. Check. Every worker reads the new checkpoint beside its steps, and keeps a copy. If any worker
   objects, the operator gets its reason and nothing has changed.
2. Roll. The gateway writes the new target, with the versions that it replaces as `earlier`. A
   worker that has another version than the target reports when it is ready to reload. One worker or
   group at a time is then told to reload: it finishes its requests, exits, and starts again.

The roll is not a sequence of commands that one gateway must live to finish. Every gateway compares
the target with the heartbeats, and all choose the same next worker, so any of them carries it on.
The choice is noted in the target as its `turn`, since a gateway that starts later cannot hear a
worker that is loading. When no worker is left, a gateway empties `earlier`. If a worker cannot load
the target after all, or does not come back, a gateway makes the former version the target again,
and the same mechanism rolls back. A rollback skips the workers that fail to load the former
version.

A *stray* has a version that is neither the target nor an earlier one, as after a restart on files
that have changed. It gets no work, and reloads without waiting for its turn. A stray that cannot
get the target's weights is used only when no other worker is left.
"""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from baton.core.protocol.context import Context
from baton.core.protocol.events import Log, RouterEffect, UpdateEnded, UpdateWeights
from baton.core.protocol.facts import Listing, Reloader, Target, Version
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Check
from baton.core.router.calls import Calls, Replies
from baton.core.router.placement import Worker
from baton.core.router.reloads import Reloads
from baton.core.router.replica import Replica

_TURN = ("turn", None)


class Rollout:
    def __init__(
        self,
        context: Context[RouterEffect],
        timeouts: Timeouts,
        workers: dict[str, Worker],
        replica: Replica,
        calls: Calls,
        reloads: Reloads,
    ) -> None:
        self._context = context
        self._timeouts = timeouts
        self._workers = workers
        self._replica = replica
        self._calls = calls
        self._reloads = reloads
        self._seen: Target | None = None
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

    def follow(self, target: Target) -> None:
        """The target has changed, through this gateway or another."""
        old, self._seen, name = self._seen, target, target.version.name
        is_new = not old or (old.id, old.version.digest) != (target.id, target.version.digest)
        for worker in self._workers.values() if is_new else ():
            worker.num_lost_loads = 0
        if not target.turn:
            self._context.deadlines.clear(_TURN)
        elif not old or old.turn != target.turn:
            self._context.after(self._reloads.timeout_s, _TURN, self._end_overdue_turn)
        if not target.earlier and (is_new or (old and old.earlier)):
            self._context.emit(Log(f"The cluster's weights are {name}."))
        elif is_new and target.problem:
            self._context.warn(f"The workers go back to the weights {name}. {target.problem}")
        elif is_new:
            self._context.emit(Log(f"The workers roll to {name}, from {target.version.path!r}."))

    def advance(self) -> None:
        """Takes the next step, if any. It depends only on the target and the workers' states."""
        if not self.target:
            self._adopt()
        if not (target := self.target):
            return
        self._reloads.compare(target)
        serving = self._serving()
        for worker in (own for own in serving if own.is_stray):
            self._reloads.order(worker, target)
        hellos = (w.link.hello for w in serving if w.version == target.version.name)
        if origins := {hello.origin for hello in hellos if hello} - target.origins:
            self._amend(replace(target, origins=target.origins | origins))
        elif target.earlier:
            self._roll(target, [worker for worker in serving if worker.wanted_version])
        elif not any(w.wanted_version and not w.load_problem for w in serving):
            self._adopt()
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
        self._context.emit(UpdateEnded(event.id, None, f"{problem} Nothing has changed."))

    def _adopt(self) -> None:
        """If all workers agree on a version, and none is to change it, it becomes the target."""
        workers, target = self._serving(), self.target
        hello = workers[0].link.hello if len({w.version for w in workers}) == 1 else None
        if not (hello and (version := hello.version)):
            return
        has_all = all(worker.link.is_up for worker in self._workers.values())
        if (
            (has_all and target.version.digest != version.digest)
            if target
            else self._has_tried_all()
        ):
            origins = frozenset(w.link.hello.origin for w in workers if w.link.hello)
            self._amend(Target(id=version.digest, version=version, origins=origins))

    def _roll(self, target: Target, outdated: list[Worker]) -> None:
        failed = next((worker for worker in outdated if worker.load_problem), None)
        if failed and not target.problem:
            self._undo(target, f"{failed.id} cannot load the new weights. {failed.load_problem}")
            return
        unfinished = [own for own in target.turn if not self._follow_turn(own, target)]
        is_any_loading = any(worker.next_version for worker in self._workers.values())
        if unfinished or is_any_loading or not self._has_tried_all():
            return
        if waiting := [w for w in outdated if not (w.load_problem or w.is_terminating)]:
            # `Reload` is sent at the next event, so the worker spreads the new `turn` first.
            ready = self._reloads.find_ready(min(waiting, key=self._turns().__getitem__), target)
            turn = tuple(Reloader(worker.id, worker.url, worker.boot_id) for worker in ready)
            if turn != target.turn:
                self._amend(replace(target, turn=turn))
        elif self._serving():
            self._amend(replace(target, earlier=(), turn=()))

    def _follow_turn(self, reloader: Reloader, target: Target) -> bool:
        """Orders the worker to reload, if it has yet to. True once its turn is over."""
        drains = self._replica.state.facts(Listing)
        if any(own.boot_id == reloader.boot_id for own in drains):
            return True
        workers = self._workers.values()
        found = [
            worker for worker in workers if reloader.id == worker.id or reloader.url == worker.url
        ]
        if any(
            worker.link.is_up and not worker.next_version and not worker.wanted_version
            for worker in found
        ):
            return True
        for worker in found:
            if worker.load_problem:
                return True
            if worker.link.is_up:
                self._reloads.order(worker, target)
            elif not (worker.link.hello or worker.next_version or worker.num_lost_loads):
                self._reloads.expect(worker, target.version.name)
        return False

    def _end_overdue_turn(self) -> None:
        target = self.target
        assert target is not None
        if target.problem:
            self._amend(replace(target, turn=()))
        else:
            ids = " and ".join(reloader.id for reloader in target.turn)
            limit = f"{self._reloads.timeout_s:g} s (--update-timeout and --load-timeout)"
            self._undo(target, f"{ids} has not come back with the new weights in {limit}.")

    def _undo(self, target: Target, problem: str) -> None:
        former, *others = target.earlier
        earlier = (target.version, *others)
        self._amend(replace(target, version=former, earlier=earlier, turn=(), problem=problem))

    def _amend(self, target: Target) -> None:
        self._replica.amend(target)
        self._reloads.compare(target)

    def _turns(self) -> dict[Worker, tuple[float, bool]]:
        """The roles take turns, so that each version has both roles for most of the roll."""
        workers = sorted(self._workers.values(), key=lambda worker: (worker.id, worker.url))
        totals, seen = Counter(worker.role for worker in workers), Counter[str]()
        turns = {}
        for worker in workers:
            turns[worker] = (seen[worker.role] + 0.5) / totals[worker.role], worker.role == "decode"
            seen[worker.role] += 1
        return turns

    def _answer(self) -> None:
        target, workers = self.target, self._workers.values()
        assert target is not None
        for id, awaited in list(self._awaited.items()):
            if target.id != awaited.id:
                problem: str | None = "Other weights have become the cluster's meanwhile."
            elif not target.earlier:
                problem = target.problem and f"{target.problem} {self._describe_undoing(target)}"
            elif target.turn or any(w.link.is_up or w.may_return for w in workers):
                continue
            else:
                problem = "No worker is left. The roll goes on when one returns."
            del self._awaited[id]
            self._context.emit(UpdateEnded(id, None if problem else target.version, problem))

    def _describe_undoing(self, target: Target) -> str:
        if stuck := [worker.id for worker in self._serving() if worker.wanted_version]:
            return f"These workers could not go back to {target.version.name}: {', '.join(stuck)}."
        return f"The workers have gone back to {target.version.name}."
