"""The simulator, driven by hand. Its invariants are checked after every event here too."""

from itertools import count

from msgspec.structs import replace

from baton.core.protocol.events import Log, Send
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.messages import Labels
from baton.sim.model import PLAIN
from baton.sim.scenario import FAULTS, FLEET_FAULTS, LONG_S, Scenario, WorkerTraits, make_generation
from baton.sim.simulation import Simulation

LIMITS = Limits(
    max_model_len=200,
    max_num_seqs=4,
    max_num_batched_tokens=8,
    block_size=4,
    num_blocks=64,
    max_inflight_loads=2,
    max_queued_requests=100,
    min_remote_tokens=4,
)
TIMEOUTS = Timeouts(queue_s=LONG_S, request_s=LONG_S, peer_s=4, step_s=60, shutdown_s=LONG_S)


def worker(name, **values):
    """The values are fields of `WorkerTraits` or of `Limits`."""
    limits = {key: values.pop(key) for key in list(values) if key in Limits.__struct_fields__}
    return WorkerTraits(name, name.partition("-")[0], replace(LIMITS, **limits), **values)


def group(role, size=2, **values):
    """The members of a group that shares its experts."""
    names = tuple(f"{role}-{rank}" for rank in range(size))
    return [worker(name, group=names, **values) for name in names]


def prompt(length, stem=0):
    return [(7 * index + stem) % 50 for index in range(length)]


class Script(Simulation):
    """One decode and one prefill worker, unless others are given. Without `faulty`, any timer
    that has to act is a violation."""

    def __init__(
        self, *workers, model=PLAIN, faulty=False, gateways=1, supervised=True, seed=0, **timeouts
    ):
        scenario = Scenario(
            seed=seed,
            workers=list(workers) or [worker("decode-0"), worker("prefill-0")],
            arrivals=[],
            timeouts=replace(TIMEOUTS, **timeouts),
            homes=(None,) * gateways,
            supervised=supervised,
            model=model,
            troubles=((0, faulty if faulty in FAULTS + FLEET_FAULTS else "crash"),)
            if faulty
            else (),
        )
        super().__init__(scenario, traced=True)
        self.gateway = self.cluster.gateways[0]
        self.logs = []
        self._names = count()
        for process in self.cluster.processes:
            process.observers.append(self._record_logs)

    def __getitem__(self, name):
        return self.cluster.workers[name]

    def engine(self, name):
        return self[name].engine

    def send(self, tokens, max_tokens=4, client_id=None, **fields):
        name = f"req-{next(self._names)}"
        generation = make_generation(name, tokens, max_tokens)
        generation = replace(generation, labels=Labels(name, client_id), **fields)
        return self.clients.open(self.gateway, generation)

    def operate(self, command, url=None, gateway=0):
        self.troubles.operate(command, self.cluster.gateways[gateway], url)

    def request(self, name, client):
        table = self.engine(name).table
        return next((r for r in table if r.labels.response_id == client.name), None)

    def phase(self, name, client):
        request = self.request(name, client)
        return request and request.phase

    def record(self, name, kind):
        """Collects a process's effects of this kind, and such messages that it sends."""
        found = []

        def observe(process, event, effects):
            items = [e.message if isinstance(e, Send) else e for e in effects]
            found.extend(item for item in items if isinstance(item, kind))

        next(p for p in self.cluster.processes if p.name == name).observers.append(observe)
        return found

    def until(self, condition, within_s=30):
        assert self.world.run(within_s, until=condition), "\n".join(self.world.trace[-30:])

    def finish(self, *clients):
        """The reasons for which they ended, once nothing is held anywhere."""
        self.drain()
        return [client.outcome.reason for client in clients]

    def _record_logs(self, process, event, effects):
        self.logs += [(self.world.now, e.text) for e in effects if isinstance(e, Log)]
