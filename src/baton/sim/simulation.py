"""Plays one scenario: the workload with its troubles, then a recovery that must be complete."""

import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from baton.core.engine.request import Request
from baton.core.protocol.messages import Continue, Reason
from baton.core.router.policy import ClusterPolicy
from baton.sim.checks import find_leftovers
from baton.sim.cluster import Cluster
from baton.sim.fleet import FleetTroubles
from baton.sim.scenario import Arrival, Scenario, draw_scenario, make_generation
from baton.sim.world import Violation

_PATIENCE_S = 30.0
"""How long a check waits: far longer than any restart, and far shorter than the long deadlines."""


@dataclass(frozen=True)
class Result:
    seed: int
    violation: str | None
    counts: Counter[str]
    trace: list[str]


class Simulation:
    def __init__(self, scenario: Scenario, *, traced: bool = False) -> None:
        self.scenario = scenario
        self.cluster = Cluster(scenario, traced=traced)
        self.world = self.cluster.world
        self.clients = self.cluster.clients
        self.troubles = FleetTroubles(self.cluster)
        self._seen_at: dict[Request, float] = {}
        self.world.after_event = self._check_after_event
        self._wait("the cluster to start", self.cluster.is_settled)

    def play(self) -> None:
        """Raises `Violation`."""
        for arrival in self.scenario.arrivals:
            self.world.after(arrival.at_s, partial(self._arrive, arrival))
        for at_s, kind in self.scenario.troubles:
            self.world.after(at_s, partial(self.troubles.cause, kind))
        self.world.run(self.scenario.duration_s)
        self.recover()

    def recover(self) -> None:
        self._wait("troubles to be mended", lambda: not self.troubles.num_unmended)
        self._wait("all workers to be listed and none paused", self._undo_operations)
        self.drain()
        # The drain may have lasted until a half-open link was noticed.
        self._wait("the cluster to settle", self._is_settled)
        self._probe()
        self.drain()

    def drain(self) -> None:
        """Runs until every request has ended and all its memory is released."""
        while self.clients.num_open:
            began_at = self.world.now
            self.world.run(_PATIENCE_S, until=lambda: not self.clients.num_open)
            if self.clients.num_open and self.clients.progressed_at <= began_at:
                raise Violation(f"{self.clients.unfinished[0].name} hangs")
        self._wait("the cluster to settle", self._is_settled)
        if not self._poll(lambda: not self._leftovers()):
            raise Violation(f"idle, {self._leftovers()[0]}")

    def _is_settled(self) -> bool:
        self.troubles.restart_split_groups()
        return self.cluster.is_settled()

    def _undo_operations(self) -> bool:
        """Undoes drains and pauses, repeating commands that were lost. True once all are undone."""
        cluster, is_undone = self.cluster, True
        gateway, routers = cluster.gateways[0], cluster.routers
        for name, worker in cluster.workers.items():
            listed = [r.workers.get(name) for r in routers if isinstance(r.policy, ClusterPolicy)]
            if not all(own and not own.is_leaving for own in listed):
                self.troubles.bring_back(gateway, name)
                for other in cluster.gateways if self.scenario.uses_dns else ():
                    cluster.look_up(other)  # A real gateway does that every two seconds.
                is_undone = False
            if worker.engine.is_paused or worker.engine.cluster.is_paused:
                self.troubles.operate(Continue(), gateway)
                is_undone = False
        return is_undone and self.troubles.is_state_agreed()

    def _arrive(self, arrival: Arrival) -> None:
        gateway = self.cluster.gateways[arrival.gateway]

        def send() -> None:
            generation = arrival.generation
            first = self.clients.open(gateway, generation)
            for choice in range(1, arrival.num_choices):
                labels = replace(generation.labels, response_id=f"{first.name}.{choice}")
                sampling = replace(generation.sampling, choice=choice)
                sibling = replace(generation, labels=labels, sampling=sampling)
                self.clients.open(gateway, sibling, first.stream)

        gateway.run(send)

    def _probe(self, name: str = "probe") -> None:
        """After all that happened, new requests succeed."""
        for index, gateway in enumerate(self.cluster.gateways):
            workers = self.cluster.workers.values()
            stranded = [w for w in workers if any(read.is_hung for read in w.reader.reads)]
            prompt = [self.world.random.randrange(10) for _ in range(12)]
            client = self.clients.open(gateway, make_generation(f"{name}-{index}", prompt, 2))
            self._wait(client.name, lambda: not self.clients.num_open)
            assert client.outcome is not None
            is_hurried = client.outcome.reason is Reason.DEADLINE  # The client checked the time.
            if client.outcome.reason is Reason.LENGTH or is_hurried:
                continue
            if all(worker.is_alive for worker in stranded):
                raise Violation(f"after the recovery, a request ended with {client.outcome}")
            # The request needed the blocks of a read that never ends, so its worker has exited.
            self.drain()
            self._probe(f"{name}-again")
            return

    def _leftovers(self) -> list[str]:
        processes = self.cluster.processes
        held = [f"{p.name} still has {what}" for p in processes for what in find_leftovers(p)]
        return held + list(self.troubles.find_disagreements())

    def _wait(self, what: str, condition: Callable[[], bool]) -> None:
        if not self._poll(condition):
            raise Violation(f"waited {_PATIENCE_S:g} s in vain for {what}")

    def _poll(self, condition: Callable[[], bool], *, may_help: bool = True) -> bool:
        give_up_at, pause_s = self.world.now + _PATIENCE_S, 0.01
        while not condition() and self.world.now < give_up_at:
            self.world.run(pause_s)
            pause_s = min(2 * pause_s, 0.25)
        if condition():
            return True
        return (
            may_help
            and self.troubles.update_split_groups()
            and self._poll(condition, may_help=False)
        )

    def _check_after_event(self) -> None:
        if self.scenario.timeouts.request_s < _PATIENCE_S:
            self.clients.check_deadlines(self.troubles.mended_at)
        if self.scenario.faults:
            return
        # A request's end must reach its workers at once: from gateway to decode to prefill.
        # A fetch that waited for its link's handshake has the cancellation right behind it.
        now, hop_s = self.world.now, self.scenario.network_s
        for worker in self.cluster.workers.values():
            for request in worker.engine.table:
                client = self.clients.by_name[request.labels.response_id]
                is_sent = request.is_fetch and request.num_computed == len(request.tokens)
                is_new = self._seen_at.setdefault(request, now) >= now - hop_s
                if client.outcome and client.ended_at < now - 3 * hop_s and not (is_sent or is_new):
                    raise Violation(f"{worker.name} still works for {client.name}, which has ended")

    def count(self) -> Counter[str]:
        counts = Counter({"events": self.world.num_events})
        for client in self.clients.all.values():
            counts[f"ended with {client.outcome.reason}" if client.outcome else "open"] += 1
        for worker in self.cluster.workers.values():
            counters = asdict(worker.engine.counters)
            counts.update({f"handoffs {end}": n for end, n in counters.pop("handoffs").items()})
            counts.update({name.replace("_", " "): n for name, n in counters.items()})
        counts["changes of weights"] = len({spec.weights for spec in self.clients.booted}) - 1
        counts["role switches"] = self.cluster.routers[0].counts["role switches"]
        counts["replays"] = sum(client.name.endswith("+") for client in self.clients.all.values())
        counts["faults"] = sum(kind in self.scenario.faults for _, kind in self.scenario.troubles)
        return counts


def simulate(seed: int, *, traced: bool = False) -> Result:
    simulation, violation = None, None
    try:
        simulation = Simulation(draw_scenario(seed), traced=traced)
        simulation.play()
    except Violation as error:
        violation = str(error)
    except Exception as error:  # The core crashed, which is a finding like any other.
        place = traceback.extract_tb(error.__traceback__)[-1]
        violation = f"{error!r} in {place.name}, line {place.lineno}"
    if simulation is None:
        return Result(seed, violation, Counter(), [])
    return Result(seed, violation, simulation.count(), simulation.world.trace or [])
