"""What a seed draws: a topology, tiny limits, a workload and a mix of trouble."""

import dataclasses
import random
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.messages import Generation, Labels, Role
from baton.core.protocol.step import Adapter, Sampling
from baton.sim.model import PLAIN, VOCAB_SIZE, Model, expected_output

POISON = VOCAB_SIZE
"""A token that kills whichever worker computes it."""

FAULTS = (
    "delay",
    "cut",
    "partition",
    "freeze",
    "crash",
    "stick",
    "lose",
    "terminate",
    "poison",
    "strand",
    "tear",
)
OPERATIONS = ("leave", "abort", "pause", "flush", "remove", "switch")
FLEET_FAULTS = ("behead", "roll", "overwrite")  # A roll counts, since workers restart for it.
FLEET_OPERATIONS = ("unlist", "adapt")
BROKEN_ADAPTER = Adapter("broken", "", "9")
"""No worker can load it."""

LONG_S = 100_000.0

_SLOW_ROW_S = 0.05  # A step of 20 such rows outlasts the shortest step timeout.


@dataclass(frozen=True)
class WorkerTraits:
    name: str
    role: Role
    limits: Limits
    chunk_tokens: int = 4  # in one offer of a handoff
    step_s: float = 0.02
    row_s: float = 0.0  # on top of that, for each row
    copy_s: float = 0.002
    can_cancel_reads: bool = True
    acceptance_rate: float = 0.7  # of drafts
    step_timeout_s: float | None = None  # in place of the scenario's
    prepare_s: float = 0.01  # to compile a grammar or to load an adapter
    weights: int = 0  # Workers with different numbers give different tokens.
    blocks_per_snapshot: int = 2  # the snapshot interval, if the model has recurrent state
    snapshots_per_handoff: int = 1  # A handoff includes one in so many of those snapshots.
    group: tuple[str, ...] = ()  # the names of the workers that keep step, its own included

    def limits_for(self, model: Model) -> Limits:
        """`limits` describes a pool for one group of layers, which grows by the other groups."""
        limits = self.limits
        state_blocks = limits.blocks_for(model.state_size)
        interval = self.blocks_per_snapshot * limits.block_size if state_blocks else 0
        return replace(
            limits,
            num_blocks=limits.num_blocks * len(model.windows) + 2 * state_blocks,
            num_host_blocks=limits.num_host_blocks * len(model.windows),
            num_members=len(self.group) or 1,
            has_drafter=model.has_drafter,
            short_context=model.short_context,
            windows=model.windows,
            state_blocks=state_blocks,
            snapshot_interval=interval,
            handoff_snapshot_interval=self.snapshots_per_handoff * interval,
        )


@dataclass(frozen=True)
class Arrival:
    at_s: float
    generation: Generation
    gateway: int = 0
    num_choices: int = 1


@dataclass(frozen=True)
class Scenario:
    seed: int
    workers: list[WorkerTraits]  # the first is a decode worker, and operators leave it one
    arrivals: list[Arrival]
    timeouts: Timeouts
    homes: tuple[str | None, ...] = (None,)  # for each gateway, the worker whose front end it is
    supervised: bool = True
    network_s: float = 0.002
    troubles: tuple[tuple[float, str], ...] = ()  # when, and which fault or operation
    duration_s: float = 2.0  # after this, all trouble is mended
    restarts_differ: bool = False  # A worker may come back with other limits and another speed,
    num_weights: int = 1  # and with any of so many versions of the weights.
    model: Model = PLAIN
    uses_dns: bool = False
    keeps_copies: bool = True  # of checkpoints
    auto_balance: bool = False

    @cached_property
    def faults(self) -> set[str]:
        return {kind for _, kind in self.troubles if kind in FAULTS + FLEET_FAULTS}


def draw_scenario(seed: int) -> Scenario:
    rng = random.Random(f"scenario {seed}")
    duration_s = rng.choice([0.2, 1.0, 3.0])
    kinds = rng.sample(OPERATIONS, rng.randint(0, 3))
    has_faults = rng.random() < 0.65
    if has_faults:
        kinds += rng.sample(FAULTS, rng.randint(1, 4))
    troubles = [(rng.uniform(0, duration_s), k) for k in kinds for _ in range(rng.randint(1, 4))]
    roles: list[Role] = ["decode"] * rng.randint(1, 2)
    roles += ["prefill"] * rng.choice([0, 1, 1, 1, 2, 2])
    num_weights = rng.choice([1, 1, 1, 2])
    workers = [
        draw_worker(rng, f"{role}-{roles[:i].count(role)}", role, num_weights if has_faults else 1)
        for i, role in enumerate(roles)
    ]
    homes = rng.choice([(None,), (None,), (None,), (None, None), (None, workers[0].name)])
    # Most seeds get long deadlines, so that no timeout can mask a missed wake-up or a leak.
    is_hurried = has_faults and rng.random() < 0.4
    timeouts = Timeouts(
        queue_s=rng.choice([0.1, 1.0]) if is_hurried else LONG_S,
        request_s=rng.choice([0.5, 3.0, LONG_S]) if is_hurried else LONG_S,
        peer_s=rng.choice([1.0, 2.0]) if has_faults else 4.0,
        step_s=rng.choice([1.0, 3.0]),
        shutdown_s=rng.choice([0.05, 1.0]) if has_faults else LONG_S,
    )
    extras = random.Random(f"extras {seed}")
    workers = _form_groups(extras, workers)
    model = dataclasses.replace(_draw_model(rng), has_drafter=extras.random() < 0.3)
    scenario = Scenario(
        seed=seed,
        workers=workers,
        arrivals=_draw_arrivals(rng, model, duration_s, len(homes)),
        timeouts=timeouts,
        homes=homes,
        supervised=rng.random() < 0.75,
        network_s=rng.choice([0.0002, 0.002, 0.02]),
        troubles=tuple(sorted(troubles)),
        duration_s=duration_s,
        restarts_differ=rng.random() < 0.6,
        num_weights=num_weights,
        model=model,
    )
    return _add_fleet(random.Random(f"fleet {seed}"), scenario)


def _add_fleet(rng: random.Random, scenario: Scenario) -> Scenario:
    """Two in five clusters also get the troubles of `fleet.py`, and often a second gateway."""
    if rng.random() >= 0.4:
        return scenario
    kinds = rng.sample(FLEET_FAULTS + FLEET_OPERATIONS + ("roll", "pause"), rng.randint(1, 3))
    duration_s = scenario.duration_s * rng.choice([1, 1, 4])  # A roll takes some seconds.
    troubles = [(rng.uniform(0, duration_s), k) for k in kinds for _ in range(rng.randint(1, 2))]
    homes = scenario.homes + (None,) * (len(scenario.homes) == 1 and rng.random() < 0.7)
    stretch = duration_s / scenario.duration_s
    arrivals = [
        Arrival(own.at_s * stretch, own.generation, rng.randrange(len(homes)), own.num_choices)
        for own in scenario.arrivals
    ]
    update_s = rng.choice([0.05, 1.0, LONG_S]) if scenario.faults else LONG_S
    supervised = scenario.supervised and rng.random() < 0.5
    return dataclasses.replace(
        scenario,
        arrivals=arrivals,
        timeouts=replace(scenario.timeouts, update_s=update_s),
        homes=homes,
        supervised=supervised,
        troubles=tuple(sorted([*scenario.troubles, *troubles])),
        duration_s=duration_s,
        uses_dns=not supervised and rng.random() < 0.6,
        keeps_copies=rng.random() < 0.7,
        auto_balance=rng.random() < 0.3,
    )


def _form_groups(rng: random.Random, workers: list[WorkerTraits]) -> list[WorkerTraits]:
    """In a third of the clusters, some workers get one or two others that share their experts."""
    formed, odds = [], rng.choice([0, 0, 0.6])
    for first in workers:
        if rng.random() >= odds:
            formed.append(first)
            continue
        names = (first.name, *(first.name + letter for letter in "bc"[: rng.randint(1, 2)]))
        members = [first, *(draw_worker(rng, name, first.role, 1) for name in names[1:])]
        formed += [dataclasses.replace(m, group=names, weights=first.weights) for m in members]
    return formed


def _draw_model(rng: random.Random) -> Model:
    """Half of the models have only full attention. The others have windows, state, or both."""
    short_context = rng.choice([None, None, None, 9, 16])
    if rng.random() < 0.5:
        return Model(short_context=short_context)
    window, state_size = rng.choice([1, 2, 5, 8, 13]), rng.choice([0, 0, 1, 3, 5])
    mixes: list[tuple[int | None, ...]]
    mixes = [(None, window), (None, window, window), (None, None, window, 3), (window,)]
    mixes += [(None,), (None,), (None,), (None, None)] if state_size else []
    return Model(rng.choice(mixes), state_size, short_context)


def draw_worker(rng: random.Random, name: str, role: Role, num_weights: int) -> WorkerTraits:
    block_size = rng.choice([1, 2, 3, 4, 8])
    row_s = rng.choice([0, 0, 0.0005, 0.0005, 0.002, 0.002, _SLOW_ROW_S, _SLOW_ROW_S])
    limits = Limits(
        max_model_len=rng.choice([32, 48, 1000]),
        max_num_seqs=rng.randint(1, 5),
        # A slow worker has to find the size of its steps by itself.
        max_num_batched_tokens=64 if row_s == _SLOW_ROW_S else rng.choice([2, 5, 8, 16, 64]),
        block_size=block_size,
        num_blocks=-(-rng.choice([24, 32, 40, 64, 160]) // block_size),
        max_inflight_loads=rng.randint(1, 3),
        max_queued_requests=rng.choice([2, 100, 100, 100]),
        min_remote_tokens=rng.choice([1, 3, 8]),
        steps_in_flight=rng.randint(1, 4),
        lookahead=rng.random() < 0.6,
        max_drafts=rng.choice([0, 0, 1, 4]),
        target_step_s=rng.choice([None, None, 0.01, 0.1]),
        num_host_blocks=rng.choice([0, 0, 8, 200, 200]) // block_size,
        max_loras=rng.randint(1, 2),
        num_sharing=rng.choice([1, 1, 2, 4]),
    )
    return WorkerTraits(
        name,
        role,
        limits,
        chunk_tokens=rng.choice([1, 4, 16, 100]),
        step_s=rng.choice([0.005, 0.02, 0.05]),
        row_s=row_s,
        copy_s=rng.choice([0.001, 0.01, 0.05]),
        can_cancel_reads=rng.random() < 0.3,
        acceptance_rate=rng.choice([0.2, 0.7, 1.0]),
        prepare_s=rng.choice([0.001, 0.05, 1.5]),
        weights=rng.randrange(num_weights),
        blocks_per_snapshot=rng.choice([1, 2, 3, 8]),
        snapshots_per_handoff=rng.choice([1, 1, 2, 100]),
    )


def _draw_arrivals(
    rng: random.Random, model: Model, duration_s: float, num_gateways: int
) -> list[Arrival]:
    stems = [rng.choices(range(VOCAB_SIZE), k=32) for _ in range(3)]
    bursts = [rng.uniform(0, duration_s) for _ in range(rng.randint(1, 5))]
    adapters = [None, *(Adapter(f"adapter-{n}", "", str(n)) for n in (1, 2, 3))]
    adapters = [*adapters, BROKEN_ADAPTER][: rng.choice([1, 1, 1, 2, 4, 5])]
    grammars = [None, *map(str, range(rng.choice([0, 0, 2, 30])))]
    arrivals: list[Arrival] = []
    for index in range(rng.randint(2, 16)):
        prompt = rng.choice(stems)[: rng.choice([0, 4, 8, 16, rng.randint(0, 24)])]
        prompt += rng.choices(range(VOCAB_SIZE), k=rng.choice([0, 1, 3, 9]) or int(not prompt))
        generation = replace(
            make_generation(f"req-{index}", prompt, rng.choice([0, 1, 2, 6, 6, 12, 12, 20, None])),
            labels=Labels(f"req-{index}", rng.choice([None, "job_1", "job_10"])),
            stop_ids=frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 2, 10]))),
            priority=rng.choice([0, 0, 0, -1, 1]),
            salt=rng.choice(["", "", "", "tenant"]),
            system_length=index % 7 * 3,
            sampling=Sampling(temperature=1, seed=rng.randint(0, 2), grammar=rng.choice(grammars)),
            wants_prompt_logprobs=rng.random() < 0.1,
            adapter=rng.choice(adapters),
            room=rng.choice([None, None, f"room {rng.randrange(4)}"]),
        )
        at_s = rng.choice(bursts) + rng.choice([0, rng.uniform(0, 0.1)])
        if arrivals and rng.random() < 0.25:  # The next turn of a chat reads what decoding cached.
            earlier = rng.choice(arrivals)
            last = earlier.generation
            turn = last.prompt + expected_output(last, last.max_tokens or 8, model) + prompt[:2]
            generation = replace(generation, prompt=turn, salt=last.salt, adapter=last.adapter)
            at_s = earlier.at_s + rng.uniform(0, duration_s)
        gateway, num_choices = rng.randrange(num_gateways), rng.choice([1] * 7 + [3])
        arrivals.append(Arrival(min(at_s, duration_s), generation, gateway, num_choices))
    return arrivals


def make_generation(name: str, prompt: list[int], max_tokens: int | None) -> Generation:
    return Generation(
        labels=Labels(name), prompt=prompt, max_tokens=max_tokens, sampling=Sampling()
    )
