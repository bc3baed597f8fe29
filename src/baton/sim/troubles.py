"""The faults and operations that a scenario names. Each is a method, and mends itself in time."""

from itertools import count

from baton.core.protocol.events import Drain, LinkDown, Operate, RemoveWorker, Tick
from baton.core.protocol.messages import Abort, Command, Continue, Flush, Pause, PauseMode, SetRole
from baton.sim.cluster import Cluster
from baton.sim.network import End
from baton.sim.process import Process, WorkerProcess
from baton.sim.scenario import POISON, make_generation
from baton.sim.world import Action, Violation

_PAUSE_MODES: list[PauseMode] = ["abort", "retract", "in_place"]

_LONGEST_FREEZE_S = 9.0


class Troubles:
    def __init__(self, cluster: Cluster) -> None:
        self.num_unmended = 0
        self.mended_at = 0.0
        self._cluster = cluster
        self._world = cluster.world
        self._random = cluster.world.random
        self._operations = count(1)

    def cause(self, kind: str) -> None:
        self._world.note("trouble", kind)
        getattr(self, kind)()

    # Faults

    def delay(self) -> None:
        network = self._cluster.network
        network.delay_s = self._random.choice([0.1, 0.5])
        self._mend(lambda: setattr(network, "delay_s", self._cluster.scenario.network_s))

    def cut(self) -> None:
        """Breaks a connection. One end learns of that at once, and the other may stay half open."""
        if ends := list(self._worker().ends.values()):
            end = self._random.choice(ends)
            for side in self._random.choice([[end], [end.other], [end, end.other]]):
                self._cluster.network.reset(side)

    def partition(self) -> None:
        network = self._cluster.network
        a, b = (process.name for process in self._random.sample(self._cluster.processes, 2))
        for source, target in self._random.choice([[(a, b)], [(a, b), (b, a)]]):
            self._world.note("trouble", f"nothing passes from {source} to {target}")
            network.partition(source, target)
            self._mend(lambda s=source, t=target: network.heal(s, t))  # type: ignore[misc]

    def freeze(self) -> None:
        """Workers in the middle of a step are chosen more often, since their watchdog is set."""
        busy = [worker for worker in self._cluster.workers.values() if worker.in_flight]
        process = self._random.choice([*self._cluster.processes, *busy * 4])
        self._world.note(process.name, "is frozen")
        process.freeze()
        beyond_a_step_s = 3 * self._cluster.scenario.timeouts.step_s
        self._mend(
            process.thaw, self._random.choice([None, min(beyond_a_step_s, _LONGEST_FREEZE_S)])
        )

    def crash(self) -> None:
        self._worker().kill(silently=self._random.random() < 0.3)

    def stick(self) -> None:
        """Steps never end, though the worker answers. It has to notice that itself."""
        worker = self._worker()
        worker.is_stuck = True

        def recover_unless_hit() -> None:
            worker.is_stuck = bool(worker.engine.in_flight.steps)

        self._mend(recover_unless_hit)

    def lose(self) -> None:
        """Reads of KV fail halfway, though their link stays up."""
        reader = self._decode_worker().reader
        reader.num_to_fail = self._random.randint(1, 3)
        self._mend(lambda: setattr(reader, "num_to_fail", 0))

    def strand(self) -> None:
        """Reads of KV neither end nor fail, though their link stays up. Some land much later."""
        reader = self._decode_worker().reader
        reader.hangs = True

        def mend() -> None:
            reader.hangs = False
            if self._random.random() < 0.6:
                reader.release()

        self._mend(mend, 4 * self._cluster.scenario.timeouts.peer_s)

    def tear(self) -> None:
        """As a read begins, its source loses the link and reuses its blocks, unknown to decode."""
        worker = self._decode_worker()

        def before_read(link: str) -> None:
            if end := worker.ends.get(link):
                end.other.host.run(lambda: self._reuse_blocks(end.other))

        worker.reader.before_read = before_read
        self._mend(lambda: setattr(worker.reader, "before_read", lambda link: None))

    def terminate(self) -> None:
        worker = self._worker()
        worker.run(lambda: worker.feed(Drain(self._cluster.scenario.timeouts.shutdown_s)))

    def poison(self) -> None:
        clients, gateway = self._cluster.clients, self._cluster.gateways[0]
        prompt = [3] * self._random.randint(0, 12) + [POISON] + [4] * self._random.randint(0, 4)

        def send_once() -> None:
            if "poison" not in clients.by_name:
                clients.open(gateway, make_generation("poison", prompt, 2))

        gateway.run(send_once)

    # What clients and operators may do without anything having failed

    def leave(self) -> None:
        clients = self._cluster.clients
        if clients.num_open:
            client = self._random.choice(clients.unfinished)
            client.gateway.run(lambda: clients.leave(client))

    def abort(self) -> None:
        rids = [client.name for client in self._cluster.clients.unfinished] + ["job_1"]
        options = [Abort(rid=rid) for rid in rids] + [Abort(prefix="job_1"), Abort(prefix="")]
        self.operate(self._random.choice(options), *self._target())

    def pause(self) -> None:
        """The pause may be lifted through another gateway."""
        (gateway, url), cluster = self._target(), self._cluster
        other = gateway if any(cluster.scenario.homes) else self._random.choice(cluster.gateways)
        self.operate(Pause(self._random.choice(_PAUSE_MODES)), gateway, url)
        self._mend(lambda: self.operate(Continue(), other, url), self._random.choice([0.01, 0.5]))

    def flush(self) -> None:
        self.operate(Flush(), *self._target())

    def remove(self) -> None:
        """The drain is undone through any gateway."""
        cluster, gateway = self._cluster, self._cluster.gateways[0]
        if name := self._spare_worker():
            gateway.run(lambda: gateway.feed(RemoveWorker(name)))
            other = cluster.gateways[0 if any(cluster.scenario.homes) else -1]
            self._mend(lambda: other.run(lambda: self.bring_back(other, name)), 1.0)

    def bring_back(self, gateway: Process, name: str) -> None:
        for member in self._cluster.workers[name].spec.group or [name]:
            self._cluster.introduce(gateway, member, by_operator=True)

    def switch(self) -> None:
        if name := self._spare_worker():
            is_decode = self._cluster.workers[name].engine.role == "decode"
            command = SetRole("prefill" if is_decode else "decode")
            self.operate(command, self._cluster.gateways[0], name)

    def operate(self, command: Command, gateway: Process, url: str | None = None) -> None:
        clients = self._cluster.clients
        abort = Abort(prefix="") if command == Pause("abort") else command

        def send() -> None:
            if isinstance(abort, Abort):
                clients.aborts.append(abort)
            gateway.feed(Operate(next(self._operations), command, url))
            for client in clients.unfinished if isinstance(abort, Abort) and not url else []:
                assert isinstance(abort, Abort)
                if client.gateway is gateway and abort.matches(client.generation.labels):
                    raise Violation(f"{client.name} goes on after {command}")

        gateway.run(send)

    def _reuse_blocks(self, end: End) -> None:
        source = end.host
        assert isinstance(source, WorkerProcess)
        if not end.is_closed:
            self._cluster.network.close(end, notify=False)
            source.feed(LinkDown(end.link, "it closed the connection"))
            source.engine.cache.flush()
            source.feed(Tick())

    def _worker(self) -> WorkerProcess:
        return self._random.choice(list(self._cluster.workers.values()))

    def _decode_worker(self) -> WorkerProcess:
        """While auto-balance is switching roles, there may be none for a moment."""
        workers = list(self._cluster.workers.values())
        return self._random.choice([w for w in workers if w.engine.role == "decode"] or workers)

    def _spare_worker(self) -> str | None:
        num_kept = len(self._cluster.scenario.workers[0].group) or 1
        return self._random.choice(list(self._cluster.workers)[num_kept:] or [""]) or None

    def _target(self) -> tuple[Process, str | None]:
        """A gateway, and the one worker that is meant, if not all of them."""
        url = self._worker().name if self._random.random() < 0.3 else None
        return self._random.choice(self._cluster.gateways), url

    def _mend(self, action: Action, within_s: float | None = None) -> None:
        def mend() -> None:
            self.num_unmended -= 1
            self.mended_at = self._world.now
            self._world.note("trouble", "mended")
            action()

        self.num_unmended += 1
        peer_s = self._cluster.scenario.timeouts.peer_s
        within_s = within_s or peer_s * self._random.choice([0.1, 1, 3])
        self._world.after(self._world.jitter(within_s), mend)
