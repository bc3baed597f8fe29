"""Auto-balance: what a worker measures, when roles change, and when they must not."""

import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.bench.summary import summarize
from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request
from baton.core.protocol.events import (
    AddWorker,
    LinkDown,
    LinkUp,
    Operate,
    Received,
    RemoveWorker,
    Send,
)
from baton.core.protocol.messages import Call, Heartbeat, Hello, SetRole, Submit
from baton.core.protocol.pressure import Demand, Pressure
from baton.core.router.policy import ClusterPolicy
from baton.core.router.router import Router
from baton.plan.profile import FORMAT, VERSION, Capacity, Costs, Profile
from baton.plan.trial import Question, Split, Trial
from tests.scripted import LIMITS, TIMEOUTS

# Whole clusters under load

CAPACITY = Capacity(
    max_model_len=4096,
    max_num_seqs=8,
    max_num_batched_tokens=256,
    block_size=16,
    num_kv_blocks=4096,
    max_inflight_loads=16,
    max_queued_requests=1000,
    min_remote_tokens=64,
    queue_timeout=600,
    request_timeout=3600,
)
PROFILE = Profile(
    format=FORMAT,
    version=VERSION,
    model="A step takes 10 ms, and 1 ms for each further row.",
    kernels="",
    date="",
    kv_bytes_per_token=1000,
    request_s=0,
    costs=Costs(step_s=0.01, row_s=[(1, 0.001)], pair_s=0, context_s=0, logit_row_s=0),
    prefill=CAPACITY,
    decode=CAPACITY,
)
# Each of these is the rate, the prompt's length and the reply's.
LONG_PROMPTS = (4, 800, 10)  # Prompts take 3.3 workers, and streams 0.1.
LONG_REPLIES = (5, 100, 300)  # Prompts take 0.5 workers, and streams 3.2.
BOTH = (4, 500, 240)  # Each takes 2.


def arrivals(*phases, phase_s=60):
    draw, requests = random.Random(0), []
    for index, (rate, prompt, reply) in enumerate(phases):
        at_s = index * phase_s
        while rate and (at_s := at_s + draw.expovariate(rate)) < (index + 1) * phase_s:
            requests.append(Request(Shape(prompt), reply, at_s))
    return requests


def ask(requests):
    return Question(PROFILE, "load", Lane(requests), {"ttft": 3000, "tpot": 20}, 1e12)


def play(requests, split, auto_balance=True):
    trial = Trial(ask(requests), Split(*split), peer_timeout_s=5, auto_balance=auto_balance)
    summary = summarize(trial.play())
    assert summary.failed == 0
    assert summary.output_tokens == sum(request.output_len for request in requests)
    return trial, summary


def count_prefill(trial):
    return sum(worker.engine.role == "prefill" for worker in trial.workers)


@pytest.mark.parametrize("start", [(0, 6), (1, 5), (5, 1)], ids=str)
@pytest.mark.parametrize(
    ("load", "fitting"), [(LONG_PROMPTS, 5), (LONG_REPLIES, 1), (BOTH, 3)], ids=str
)
def test_any_start_leads_to_the_split_that_fits_the_load(start, load, fitting):
    trial, _ = play(arrivals(load), start)
    assert count_prefill(trial) == fitting, trial.switches


def test_a_shifting_load_is_served_better_than_by_any_fixed_split():
    requests = arrivals((2.5, 800, 10), (3, 100, 300), (2.5, 800, 10), phase_s=40)
    trial, summary = play(requests, (2, 2))
    fixed = [play(requests, (n, 4 - n), auto_balance=False)[1].attainment for n in range(4)]
    assert summary.attainment > max(fixed)
    assert sum(a.role != b.role for a, b in pairwise(trial.switches)) == 2


def test_a_steady_load_with_random_arrivals_does_not_flap():
    trial, _ = play(arrivals(BOTH, phase_s=150), (3, 3))
    assert trial.switches == []


def test_the_pauses_between_bursts_switch_nothing():
    trial, _ = play(arrivals(*[BOTH, (0, 0, 0)] * 5, phase_s=20), (3, 3))
    assert trial.switches == []


def test_a_light_load_switches_nothing_however_uneven():
    trial, _ = play(arrivals((0.3, 100, 300)), (4, 2))
    assert trial.switches == []


def test_one_long_prompt_switches_nothing():
    trial, _ = play([Request(Shape(3700), 300)], (1, 5))
    assert trial.switches == []


@pytest.mark.parametrize("split", [(0, 1), (1, 1)], ids=str)
def test_the_gauges_add_up_to_the_work_wherever_it_is_done(split):
    """Each second brings 0.2 s of prompts, and 300 of the 470 tokens that a worker can give."""
    requests = [Request(Shape(200), 300, at_s) for at_s in range(100)]
    trial, demands = Trial(ask(requests), Split(*split), peer_timeout_s=5), []

    def read_on_arrival(process, event, effects):
        if isinstance(event, Received) and isinstance(event.message, Submit):
            demands[:] = [worker.engine.gauge.read().lasting for worker in trial.workers]

    trial.workers[-1].observers.append(read_on_arrival)
    trial.play()
    assert sum(demand.prefill for demand in demands) == pytest.approx(0.2, rel=0.15)
    assert sum(demand.decode for demand in demands) == pytest.approx(300 / 470, rel=0.15)


# Gateways, told by hand what the workers say

WINDOW_S = 1.0


class Fleet:
    """Workers that obey at once. A gateway hears of that only when the test lets it listen."""

    def __init__(self, num_prefill, num_decode, groups=None):
        self.now = 0.0
        self.roles = {f"prefill-{i}": "prefill" for i in range(num_prefill)}
        self.roles |= {f"decode-{i}": "decode" for i in range(num_decode)}
        self.statuses = dict.fromkeys(self.roles, "serving")
        self.groups = groups or {}
        self.switched_at = {}
        self.commands = []
        self.demand, self.num_waiting = Demand(), 0

    def press(self, prefill, decode, num_waiting=0):
        self.demand = Demand(prefill / len(self.roles), decode / len(self.roles))
        self.num_waiting = num_waiting / len(self.roles)

    def set_role(self, name, role):
        if self.roles[name] != role:
            self.roles[name], self.switched_at[name] = role, self.now

    def open_gateway(self, names=None, connect=True):
        gateway = Router(replace(TIMEOUTS, peer_s=1e6), 10, ClusterPolicy(), auto_balance=True)
        for name in names or self.roles:
            self.feed(gateway, AddWorker(name, name.partition("-")[0]))
        for name in gateway.workers if connect else ():
            self.connect(gateway, name)
        return gateway

    def connect(self, gateway, name):
        hello = Hello(id=name, boot_id=name, pid=0, fingerprint={}, peer_timeout_s=1e6)
        limits = replace(LIMITS, max_inflight_loads=16)
        hello = replace(hello, limits=limits, group=self.groups.get(name))
        self.feed(gateway, LinkUp(name, hello))
        self.feed(gateway, self.beat(name))

    def beat(self, name):
        pressure = Pressure(
            window_s=WINDOW_S,
            recent=self.demand,
            lasting=self.demand,
            num_waiting=self.num_waiting,
            role_age_s=self.now - self.switched_at[name] if name in self.switched_at else None,
        )
        beat = Heartbeat(role=self.roles[name], status=self.statuses[name], pressure=pressure)
        return Received(name, beat)

    def feed(self, gateway, event):
        for effect in gateway.handle(event, self.now):
            match effect:
                case Send(link=name, message=Call(command=SetRole(role=role))):
                    self.commands.append((name, role))
                    self.set_role(name, role)

    def run(self, seconds, *gateways):
        """All gateways get the same heartbeats, so none hears in time of what another does."""
        for _ in range(round(2 * seconds / WINDOW_S)):
            self.now += WINDOW_S / 2
            beats = {name: self.beat(name) for name in self.roles}
            for gateway in gateways:
                for name in [w.url for w in gateway.workers.values() if w.link.is_up]:
                    self.feed(gateway, beats[name])


def test_an_idle_cluster_switches_nothing():
    for split in [(0, 4), (1, 3), (3, 1)]:
        fleet = Fleet(*split)
        fleet.run(100, fleet.open_gateway())
        assert fleet.commands == []


def test_gateways_that_act_at_once_switch_the_same_worker():
    fleet = Fleet(4, 4)
    gateways = fleet.open_gateway(), fleet.open_gateway(sorted(fleet.roles, reverse=True))
    fleet.press(3.8, 2.0)
    fleet.run(100, *gateways)
    assert fleet.commands == [("decode-3", "prefill")] * 2


@pytest.mark.parametrize("num_waiting", [0, 1000])
def test_no_steady_pressure_moves_workers_both_ways(num_waiting):
    draw = random.Random(0)
    for _ in range(60):
        num_prefill = draw.randrange(8)
        fleet = Fleet(num_prefill, 8 - num_prefill)
        fleet.press(draw.uniform(0, 6), draw.uniform(0, 6), num_waiting)
        fleet.run(15, fleet.open_gateway(), fleet.open_gateway())
        assert len({role for _, role in fleet.commands}) <= 1
        assert "decode" in fleet.roles.values()


def test_a_new_gateway_waits_before_it_undoes_a_recent_switch():
    fleet = Fleet(4, 4)
    fleet.set_role("prefill-0", "decode")
    fleet.press(3, 1, num_waiting=100)
    gateway = fleet.open_gateway(sorted(fleet.roles, reverse=True))  # It hears prefill-0 late.
    fleet.run(3, gateway)
    assert fleet.commands == []
    fleet.run(2, gateway)
    assert fleet.commands


def test_an_operators_switch_counts_before_the_worker_reports_it():
    fleet = Fleet(2, 2)
    gateway = fleet.open_gateway()
    fleet.press(2, 0.1, num_waiting=100)
    beats = [fleet.beat(name) for name in fleet.roles]
    fleet.now += 10
    fleet.feed(gateway, Operate(1, SetRole("prefill"), "decode-0"))
    for beat in beats:
        fleet.feed(gateway, beat)
    fleet.run(10, gateway)
    assert fleet.commands == [("decode-0", "prefill")]


@pytest.mark.parametrize(("pressure", "role"), [((4, 0), "decode"), ((0, 4), "prefill")])
def test_each_role_keeps_a_worker(pressure, role):
    fleet = Fleet(3, 3)
    fleet.press(*pressure, num_waiting=1000)
    fleet.run(100, fleet.open_gateway())
    assert list(fleet.roles.values()).count(role) == 1


@pytest.mark.parametrize("status", ["paused", "draining", "starting"])
def test_a_worker_that_does_not_serve_is_neither_switched_nor_relied_on(status):
    fleet = Fleet(2, 3)
    fleet.statuses["decode-2"] = status
    fleet.press(2, 0.1, num_waiting=1000)
    fleet.run(100, fleet.open_gateway())
    assert fleet.commands == [("decode-1", "prefill")]


def test_a_group_switches_as_a_whole_and_the_last_one_stays():
    fleet = Fleet(2, 4, {f"decode-{i}": f"group-{i // 2}" for i in range(4)})
    fleet.press(2, 0.1, num_waiting=1000)
    fleet.run(100, fleet.open_gateway())
    assert sorted(fleet.commands) == [("decode-2", "prefill"), ("decode-3", "prefill")]


@pytest.mark.parametrize(
    "loss", [LinkDown("decode-0", "closed"), RemoveWorker("decode-0")], ids=["crash", "drain"]
)
def test_the_last_decode_worker_is_replaced_at_once(loss):
    fleet = Fleet(2, 1)
    fleet.switched_at["prefill-0"] = 0.0
    gateways = fleet.open_gateway(), fleet.open_gateway(sorted(fleet.roles, reverse=True))
    for gateway in gateways:
        fleet.feed(gateway, loss)
        fleet.feed(gateway, fleet.beat("prefill-1"))
    assert fleet.commands == [("prefill-0", "decode")] * 2


def test_a_race_that_leaves_no_decode_worker_is_mended_at_once():
    fleet = Fleet(0, 2)
    gateway = fleet.open_gateway()
    for name in fleet.roles:
        fleet.set_role(name, "prefill")
        fleet.feed(gateway, fleet.beat(name))
    assert fleet.commands == [("decode-0", "decode")]


def test_a_new_gateway_does_not_replace_a_decode_worker_that_it_has_yet_to_hear():
    fleet = Fleet(1, 1)
    gateway = fleet.open_gateway(connect=False)
    fleet.connect(gateway, "prefill-0")
    fleet.run(2, gateway)
    assert fleet.commands == []
    fleet.feed(gateway, LinkDown("decode-0", "refused"))
    assert fleet.commands == [("prefill-0", "decode")]
