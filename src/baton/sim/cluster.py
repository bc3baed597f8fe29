"""A scenario's gateways and workers, and a stand-in for the workers' supervisor."""

from dataclasses import replace
from functools import partial
from itertools import count

from msgspec import structs

from baton.core.protocol.events import AddWorker, Discovered, Effect, Unresponsive
from baton.core.protocol.facts import Version
from baton.core.protocol.messages import Hello, Role, Update
from baton.core.router.policy import ClusterPolicy, LocalPolicy
from baton.core.router.router import Router
from baton.sim.checks import (
    OwnPauseCheck,
    check_books,
    check_fetches_need_a_serving_prefill_worker,
    check_load_slot_waits,
    check_memory,
    check_no_timer_acts,
    check_only_operators_pause,
    check_only_stuck_workers_exit,
    check_suggested_peers,
)
from baton.sim.clients import Clients
from baton.sim.disks import Disks
from baton.sim.fairness import FairnessCheck
from baton.sim.groups import Groups, KeepingStepCheck
from baton.sim.network import Network
from baton.sim.process import Observer, Process, WorkerProcess
from baton.sim.scenario import Scenario, WorkerTraits, draw_worker
from baton.sim.world import World

_RESTART_S = 1.5


def origin_of(traits: WorkerTraits) -> str:
    """The folder that a worker's MODEL names. At first it holds the weights of its traits."""
    return f"model-{traits.weights}"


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
        self.disks = Disks(keeps_copies=scenario.keeps_copies)
        self.unlisted: set[str] = set()  # the workers that DNS leaves out
        self._common_checks: list[Observer] = [] if scenario.faults else [check_no_timer_acts]
        for spec in scenario.workers:
            self._boot(spec, spec.role, self._read_origin(spec))
        self.gateways = [self._open_gateway(i, home) for i, home in enumerate(scenario.homes)]

    @property
    def processes(self) -> list[Process]:
        return [*self.gateways, *self.workers.values()]

    @property
    def routers(self) -> list[Router]:
        return [g.machine for g in self.gateways if isinstance(g.machine, Router)]

    def is_settled(self) -> bool:
        """Whether every worker is alive and awake, and every gateway has heard from it."""
        is_whole = all(map(self.groups.is_whole, self.workers.values()))
        return (
            is_whole
            and all(p.is_alive and not p.is_frozen for p in self.processes)
            and all(
                worker.status == "serving" and worker.link.hello is self.workers[url].hello
                for router in self.routers
                for url, worker in router.workers.items()
            )
        )

    def watch(self, observer: Observer) -> None:
        """Lets an observer see every process, present or future."""
        self._common_checks.append(observer)
        for process in self.processes:
            process.observers.append(observer)

    def introduce(self, gateway: Process, name: str, *, by_operator: bool = False) -> None:
        role, supervised = self.workers[name].engine.role, self.scenario.supervised
        gateway.feed(AddWorker(name, role, supervised=supervised, by_operator=by_operator))

    def resolve(self, unlisted: set[str]) -> None:
        """DNS changes, and each gateway notices in its own time."""
        self.unlisted = unlisted
        for gateway in self.gateways:
            feed = partial(gateway.run, partial(self.look_up, gateway))
            self.world.after(self.world.jitter(0.2), feed)

    def replace_gateway(self, index: int) -> None:
        self.gateways[index].is_silent = False
        self.gateways[index] = self._open_gateway(index, self.scenario.homes[index])

    def look_up(self, gateway: Process) -> None:
        listed = (own for own in self.scenario.workers if own.name not in self.unlisted)
        gateway.feed(Discovered({own.name: own.role for own in listed}))

    def _hello(self, name: str) -> Hello:
        pid, timeout_s = next(self._pids), self.scenario.timeouts.peer_s
        return Hello(id=name, boot_id=str(pid), pid=pid, fingerprint={}, peer_timeout_s=timeout_s)

    def _read_origin(self, traits: WorkerTraits) -> Version:
        self.disks.folders.setdefault(origin := origin_of(traits), traits.weights)
        version = self.disks.read(traits.name, origin)
        assert version is not None
        return version

    def _boot(
        self, traits: WorkerTraits, role: Role, version: Version, failed: Update | None = None
    ) -> None:
        model = replace(self.scenario.model, weights=int(version.digest))
        spec = replace(traits, limits=traits.limits_for(model), weights=model.weights)
        self._traits[spec.name] = traits
        world, timeouts = self.world, self.scenario.timeouts
        hello = structs.replace(
            self._hello(spec.name),
            fingerprint={"weights": version.digest},
            limits=spec.limits,
            group=spec.group[0] if spec.group else None,
            version=version,
            origin=origin_of(traits),
        )
        world.note(spec.name, f"starts as {role} with weights {version.digest} and {spec.limits}")
        worker = WorkerProcess(
            spec,
            model,
            role,
            hello,
            timeouts,
            world,
            self.network,
            self._pools,
            self.groups,
            self.disks,
            failed,
        )
        if self.scenario.auto_balance:  # The window is shortened, since a seed lasts only seconds.
            worker.engine.gauge.window_s = timeouts.peer_s / 16
        worker.observers += [check_books, check_memory, check_load_slot_waits]
        worker.observers += [check_fetches_need_a_serving_prefill_worker, FairnessCheck()]
        worker.observers += [check_only_stuck_workers_exit, OwnPauseCheck(), *self._common_checks]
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
        is_reload = dead.has_exited and dead.engine.updates.is_reloading
        if scenario.restarts_differ and not is_reload:
            other = draw_worker(self.world.random, spec.name, spec.role, scenario.num_weights)
            spec = replace(other, group=spec.group, weights=spec.weights) if spec.group else other
        self._boot(spec, dead.engine.role, *self._load(dead, spec, is_reload=is_reload))

    def _load(
        self, dead: WorkerProcess, spec: WorkerTraits, *, is_reload: bool
    ) -> tuple[Version, Update | None]:
        """The weights that the next process gets, and the update that it has failed to load."""
        is_own_choice = is_reload and not self.scenario.supervised
        for mate in (self.workers[name] for name in spec.group if not is_own_choice):
            if mate.is_alive and mate.hello.version and not mate.engine.lockstep.is_formed:
                return mate.hello.version, None  # A group is restarted as one unit.
        assert dead.hello.version is not None
        target, wanted = (
            self.routers[0].rollout.target,
            dead.engine.updates.state if is_reload else None,
        )
        if self.scenario.supervised and target and origin_of(spec) in target.origins:
            wanted = Update("reloading", target.id, target.version)
        if wanted is None:
            return self._read_origin(spec), None
        if not self.disks.kills(spec.name, wanted.version):
            if version := self.disks.load(spec.name, wanted.version):
                return version, None
        elif not self.scenario.supervised:  # Whoever restarts it knows nothing of the update.
            return self._read_origin(spec), None
        last = dead.hello.version
        former = self.disks.read(spec.name, last.path, last.digest) or self._read_origin(spec)
        return former, structs.replace(wanted, phase="failed", problem="It is out of memory.")

    def _open_gateway(self, index: int, home: str | None) -> Process:
        max_queued = self.scenario.workers[0].limits.max_queued_requests
        policy = LocalPolicy(home) if home else ClusterPolicy()
        hello, balances = self._hello(f"gateway-{index}"), self.scenario.auto_balance and not home
        router = Router(
            self.scenario.timeouts, max_queued, policy, boot_id=hello.boot_id, auto_balance=balances
        )
        gateway = Process(router, hello, self.world, self.network)
        gateway.observers += [
            check_books,
            check_suggested_peers,
            check_only_operators_pause,
            self.clients.observe,
            self._supervise,
        ]
        gateway.observers += self._common_checks
        for name in ([home] if home else []) if self.scenario.uses_dns else self.workers:
            self.introduce(gateway, name)
        if self.scenario.uses_dns:
            self.look_up(gateway)
        return gateway

    def _supervise(self, gateway: Process, event: object, effects: list[Effect]) -> None:
        for effect in effects:
            if (
                isinstance(effect, Unresponsive)
                and self.workers[effect.url].hello.pid == effect.pid
            ):
                self.workers[effect.url].kill()
