"""What happens to a fleet over months: gateways die, weights change, and workers come and go."""

from collections.abc import Iterator
from itertools import count

from baton.core.protocol.events import Effect, Exit, SetAdapter, UpdateEnded, UpdateWeights
from baton.core.protocol.facts import NamedAdapter
from baton.core.protocol.step import Adapter
from baton.core.router.router import Router
from baton.sim.cluster import Cluster
from baton.sim.disks import DEADLY, UNLOADABLE
from baton.sim.process import Process, WorkerProcess
from baton.sim.troubles import Troubles
from baton.sim.world import Violation


class FleetTroubles(Troubles):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._updates: dict[int, tuple[Process, int | None]] = {}  # unanswered, with their weights
        self._serials = count(1)
        self._has_good_update = False
        cluster.watch(self._observe)

    # Faults

    def behead(self) -> None:
        """A gateway dies and is replaced. Its clients ask another for the rest of their replies."""
        cluster = self._cluster
        index = self._random.randrange(len(cluster.gateways))
        if not (gateway := cluster.gateways[index]).is_alive:
            return
        gateway.kill(silently=self._random.random() < 0.3)
        requests = cluster.clients.cut_off(gateway)

        def reconnect() -> None:
            heir = self._random.choice(cluster.gateways)
            heir.run(lambda: cluster.clients.replay(heir, requests))

        self._mend(lambda: cluster.replace_gateway(index))
        self._mend(reconnect)

    def roll(self) -> None:
        """The checkpoint may be good, bad, or fail only when it is loaded."""
        weights = self._random.choice([0, 2, 2, 3, 3, None, UNLOADABLE, DEADLY])
        self.update_weights(self._cluster_gateway(), weights)

    def update_weights(self, gateway: Process, weights: int | None) -> None:
        id = next(self._serials)
        path = f"update-{id}"
        self._cluster.disks.folders[path] = weights

        def send() -> None:
            self._updates[id] = gateway, weights
            self._has_good_update |= weights is not None
            gateway.feed(UpdateWeights(id, path))

        gateway.run(send)

    def overwrite(self) -> None:
        """The files change under a worker, which then crashes."""
        worker, folders = self._worker(), self._cluster.disks.folders
        folders[self._random.choice([worker.hello.origin, *folders])] = self._random.choice([4, 5])
        worker.kill()

    # Operations

    def unlist(self) -> None:
        """DNS stops naming a worker for a while."""
        cluster = self._cluster
        if cluster.scenario.uses_dns and (name := self._spare_worker()):
            names = set(cluster.workers[name].spec.group or [name])
            cluster.resolve(cluster.unlisted | names)
            self._mend(lambda: cluster.resolve(cluster.unlisted - names), 1.0)

    def adapt(self) -> None:
        gateway, name = self._random.choice(self._cluster.gateways), self._random.choice("ab")
        adapter = self._random.choice([None, Adapter(name, "", str(next(self._serials)))])
        gateway.run(lambda: gateway.feed(SetAdapter(NamedAdapter(name, adapter))))

    def restart_split_groups(self) -> None:
        """Members whose files are gone may be left with different weights. An operator mends it."""
        if "overwrite" in self._cluster.scenario.faults:
            for member in self._find_split_members():
                member.kill()

    def update_split_groups(self) -> bool:
        """If only some members can load the cluster's weights, an operator rolls out good ones."""
        if is_split := bool(self._find_split_members()):
            self.update_weights(self._cluster.gateways[0], 2)
        return is_split

    def _find_split_members(self) -> list[WorkerProcess]:
        """The members of each group that cannot form, and whose cause the gateway has logged."""
        cluster, router, found = self._cluster, self._cluster.routers[0], list[WorkerProcess]()
        for name, listed in () if router.rollout.is_rolling else router.workers.items():
            members = [cluster.workers[own] for own in cluster.workers[name].spec.group]
            is_split = len({member.spec.weights for member in members}) > 1
            if is_split and listed.load_problem and all(member.is_alive for member in members):
                found += [member for member in members if member not in found]
        return found

    # Checks

    def is_state_agreed(self) -> bool:
        """A drained worker has no link over which it could hear of anything."""
        routers = self._cluster.routers
        listed = (w for name, w in self._cluster.workers.items() if name in routers[0].workers)
        states = [
            *(router.replica.state for router in routers),
            *(w.engine.cluster for w in listed),
        ]
        return all(state.entries == states[0].entries for state in states)

    def find_disagreements(self) -> Iterator[str]:
        """Once all is mended, every process has the same state, and every roll has ended."""
        cluster, scenario = self._cluster, self._cluster.scenario
        if not self.is_state_agreed():
            yield "the copies of the cluster's state differ"
        if any(gateway.is_alive for gateway, _ in self._updates.values()):
            yield "an update of the weights has no answer"
        if not (target := cluster.routers[0].rollout.target):
            return
        if target.earlier:
            yield "a roll of weights has not ended"
        for worker in cluster.workers.values():
            version = worker.hello.version
            is_listed = worker.name in cluster.routers[0].workers
            if not (is_listed and version and worker.hello.origin in target.origins):
                continue
            has_tried = cluster.routers[0].workers[worker.name].load_problem is not None
            is_hard = int(target.version.digest) in (UNLOADABLE, DEADLY)
            may_fail = is_hard or "overwrite" in scenario.faults
            if version.digest != target.version.digest and not (has_tried and may_fail):
                yield f"{worker.name} has the weights {version.digest}, not the cluster's"

    def _observe(self, process: Process, event: object, effects: list[Effect]) -> None:
        faults = self._cluster.scenario.faults
        for effect in effects:
            if isinstance(effect, UpdateEnded):
                _, weights = self._updates.pop(effect.id)
                is_other = effect.version and effect.version.digest != str(weights)
                if is_other and "overwrite" not in faults:
                    raise Violation(f"an update to {weights} ended with {effect.version}")
                assert isinstance(process.machine, Router)
                for worker in process.machine.workers.values() if effect.version else ():
                    if worker.takes_work and worker.wanted_version:
                        raise Violation(f"an update has succeeded without {worker.id}")
            elif isinstance(effect, Exit) and faults == {"roll"}:
                assert isinstance(process, WorkerProcess)
                self._check_turn(process)

    def _check_turn(self, worker: WorkerProcess) -> None:
        """With nothing else amiss, a roll takes one worker or group out of service at a time."""
        if not self._has_good_update:
            raise Violation(f"{worker.name} has exited for a bad checkpoint")
        kinds = [kind for _, kind in self._cluster.scenario.troubles]
        if kinds.count("roll") > 1 or {"remove", "unlist", "switch"} & set(kinds):
            return  # Gateways may then disagree for a moment on whose turn it is.
        for other in self._cluster.workers.values():
            is_mate = other is worker or other.name in worker.spec.group
            if not (is_mate or other.is_alive):
                raise Violation(f"{worker.name} reloads while {other.name} is still down")

    def _cluster_gateway(self) -> Process:
        pairs = zip(self._cluster.gateways, self._cluster.scenario.homes, strict=True)
        return self._random.choice([gateway for gateway, home in pairs if home is None])
