"""A scenario's gateways and workers, and a stand-in for the workers' supervisor."""

from dataclasses import replace
from itertools import count

from baton.core.protocol.events import AddWorker, Effect, Unresponsive
from baton.core.protocol.messages import Hello, Role
from baton.core.router.policy import ClusterPolicy, LocalPolicy
from baton.core.router.router import Router
from baton.sim.checks import (
    check_books,
    check_fetches_need_a_serving_prefill_worker,
    check_load_slot_waits,
    check_memory,
    check_no_timer_acts,
    check_only_stuck_workers_exit,
    check_suggested_peers,
)
from baton.sim.clients import Clients
from baton.sim.fairness import FairnessCheck
from baton.sim.groups import Groups, KeepingStepCheck
from baton.sim.network import Network
from baton.sim.process import Process, WorkerProcess
from baton.sim.scenario import Scenario, WorkerTraits, draw_worker
from baton.sim.world import World

_RESTART_S = 1.5


class Cluster:
    def __init__(self, scenario: Scenario, *, traced: bool = False) -> None:
        self.scenario = scenario
        self.world = World(scenario.seed, traced=traced)
        self.network = Network(self.world, scenario.network_s)
        self.clients = Clients(self.world, scenario)
        self.workers: dict[str, WorkerProcess] = {}
        self.next_specs: dict[str, WorkerTraits] = {}  # for a scripted worker's next restart
        self._traits: dict[str, WorkerTraits] = {}  # of each worker's present boot
        self._pids = count(1)
        self._pools: dict[bytes, WorkerProcess] = {}
        self.groups = Groups(scenario)
        self._common_checks = [] if scenario.faults else [check_no_timer_acts]
        for spec in scenario.workers:
            self._boot(spec, spec.role)
        self.gateways = [self._open_gateway(i, home) for i, home in enumerate(scenario.homes)]

    @property
    def processes(self) -> list[Process]:
        return [*self.gateways, *self.workers.values()]

    def is_settled(self) -> bool:
        """Whether every worker is alive and awake, and every gateway has heard from it."""
        is_whole = all(map(self.groups.is_whole, self.workers.values()))
        return (
            is_whole
            and all(p.is_alive and not p.is_frozen for p in self.processes)
            and all(
                worker.status == "serving" and worker.link.hello is self.workers[url].hello
                for gateway in self.gateways
                if isinstance(gateway.machine, Router)
                for url, worker in gateway.machine.workers.items()
            )
        )

    def introduce(self, gateway: Process, name: str) -> None:
        role = self.workers[name].engine.role
        gateway.feed(AddWorker(name, role, supervised=self.scenario.supervised))

    def _hello(self, name: str, spec: WorkerTraits | None = None) -> Hello:
        pid = next(self._pids)
        return Hello(
            id=name,
            boot_id=str(pid),
            pid=pid,
            fingerprint={"weights": str(spec.weights)} if spec else {},
            peer_timeout_s=self.scenario.timeouts.peer_s,
            limits=spec.limits if spec else None,
            group=spec.group[0] if spec and spec.group else None,
        )

    def _boot(self, traits: WorkerTraits, role: Role) -> None:
        model = replace(self.scenario.model, weights=traits.weights)
        spec = replace(traits, limits=traits.limits_for(model))
        self._traits[spec.name] = traits
        world, hello = self.world, self._hello(spec.name, spec)
        world.note(spec.name, f"starts as {role} with {spec.limits}")
        timeouts = self.scenario.timeouts
        worker = WorkerProcess(
            spec, model, role, hello, timeouts, world, self.network, self._pools, self.groups
        )
        worker.observers += [check_books, check_memory, check_load_slot_waits]
        worker.observers += [check_fetches_need_a_serving_prefill_worker, FairnessCheck()]
        worker.observers += [check_only_stuck_workers_exit, *self._common_checks]
        worker.observers += [self.groups.check_blame, KeepingStepCheck()] * bool(spec.group)
        self.clients.booted.append(spec)
        worker.on_poison = self.clients.count_poison_death
        worker.on_death = lambda: world.after(
            world.jitter(_RESTART_S), lambda: self._restart(worker)
        )
        if previous := self.workers.get(spec.name):
            previous.is_silent = False  # The host is back, and resets its old connections.
        self.workers[spec.name] = worker

    def _restart(self, dead: WorkerProcess) -> None:
        scenario, spec = self.scenario, self.next_specs.pop(dead.name, self._traits[dead.name])
        if scenario.restarts_differ:
            other = draw_worker(self.world.random, spec.name, spec.role, scenario.num_weights)
            spec = replace(other, group=spec.group, weights=spec.weights) if spec.group else other
        self._boot(spec, dead.engine.role)

    def _open_gateway(self, index: int, home: str | None) -> Process:
        max_queued = self.scenario.workers[0].limits.max_queued_requests
        policy = LocalPolicy(home) if home else ClusterPolicy()
        router = Router(self.scenario.timeouts, max_queued, policy)
        gateway = Process(router, self._hello(f"gateway-{index}"), self.world, self.network)
        gateway.observers += [
            check_books,
            check_suggested_peers,
            self.clients.observe,
            self._supervise,
        ]
        gateway.observers += self._common_checks
        for name in self.workers:
            self.introduce(gateway, name)
        return gateway

    def _supervise(self, gateway: Process, event: object, effects: list[Effect]) -> None:
        for effect in effects:
            if (
                isinstance(effect, Unresponsive)
                and self.workers[effect.url].hello.pid == effect.pid
            ):
                self.workers[effect.url].kill()
