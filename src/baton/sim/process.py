"""One boot of a gateway or a worker: the simulator's counterpart of the server's shells."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import msgpack
from msgspec.structs import replace

from baton.core.engine.audit import check_seats
from baton.core.engine.engine import Engine
from baton.core.engine.sender import CHUNK_BYTES
from baton.core.engine.sharing import MAX_WEIGHT, share_of
from baton.core.protocol.events import (
    AbandonStep,
    AdapterLoaded,
    CheckStep,
    CheckWeights,
    Close,
    CloseReader,
    CompileGrammar,
    ConnectGroup,
    Copy,
    CopyDone,
    Dial,
    DropGrammar,
    Effect,
    Exit,
    GrammarCompiled,
    GroupConnected,
    JoinGroup,
    Launch,
    LoadAdapter,
    OpenReader,
    ReadKV,
    RestoreKV,
    Send,
    StepDone,
    StepStalled,
    StoreKV,
    Tick,
    WeightsChecked,
)
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Hello, Member, Role, Update
from baton.core.protocol.step import Step
from baton.core.router.router import Router
from baton.sim.device import Device
from baton.sim.disks import Disks
from baton.sim.model import Model
from baton.sim.network import End, Network
from baton.sim.reads import Reader
from baton.sim.scenario import BROKEN_ADAPTER, POISON, WorkerTraits
from baton.sim.trace import describe
from baton.sim.world import Action, Violation, World

if TYPE_CHECKING:
    from baton.sim.groups import Groups

_LAYER_S = 0.003  # An abandoned step stops at the end of its present layer.
_CONNECT_S = 0.5
_STEP_DECODER = msgpack.Decoder(Step)

Observer = Callable[["Process", Any, list[Effect]], None]


class Process:
    def __init__(
        self, machine: Engine | Router, hello: Hello, world: World, network: Network
    ) -> None:
        self.name = hello.id
        self.hello = hello
        self.machine = machine
        self.ends: dict[str, End] = {}
        self.is_alive = True
        self.is_silent = False
        self.has_exited = False  # by its own decision
        self.observers: list[Observer] = []  # They see each event with its effects.
        self.on_death: Action = lambda: None
        self._world = world
        self._network = network
        self._clock_origin = world.random.choice([0, -500, 2**20])
        self._backlog: list[Action] | None = None  # while frozen
        self._tick_due: float | None = None
        network.hosts[self.name] = self

    @property
    def is_frozen(self) -> bool:
        return self._backlog is not None

    def run(self, action: Action) -> None:
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.is_alive:
            action()

    def run_soon(self, action: Action) -> None:
        self._world.after(0, lambda: self.run(action))

    def feed(self, event: Any, not_before: float = -1e18) -> None:
        world = self._world
        world.num_events += 1
        if world.trace is not None and (text := describe(event)):
            world.note(self.name, text)
        now = max(world.now + self._clock_origin, not_before)
        effects = list[Effect](self.machine.handle(event, now))
        for effect in effects:
            if world.trace is not None and (text := describe(effect)):
                world.note(self.name, f"  -> {text}")
            self._carry_out(effect)
        for observe in self.observers:
            observe(self, event, effects)
        if any(isinstance(effect, Exit) for effect in effects):
            self.has_exited = True
            self.kill()
        self._arm_timer()
        world.after_event()

    def freeze(self) -> None:
        if self._backlog is None and self.is_alive:
            self._backlog = []

    def thaw(self) -> None:
        backlog, self._backlog = self._backlog or [], None
        if self._world.random.random() < 0.5:
            self.run(lambda: self.feed(Tick()))  # A loop may run its timers before its sockets.
        for action in backlog:
            self.run(action)

    def kill(self, *, silently: bool = False) -> None:
        if not self.is_alive:
            return
        self._world.note(self.name, "is dead")
        self.is_alive, self.is_silent, self._backlog = False, silently, None
        for end in list(self.ends.values()):
            self._network.close(end, notify=not silently)
        self.on_death()

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case Send() if end := self.ends.get(effect.link):
                self._network.send(end, effect.message)
            case Dial():
                self._network.dial(self, effect.link)
            case Close() if end := self.ends.get(effect.link):
                self._network.close(end)

    def _arm_timer(self) -> None:
        due = self.machine.context.deadlines.next
        if due is not None and (self._tick_due is None or due < self._tick_due):
            self._tick_due = due
            self._world.at(due - self._clock_origin, lambda: self.run(lambda: self._tick(due)))

    def _tick(self, due: float) -> None:
        if self._tick_due == due:
            self._tick_due = None
            self.feed(Tick(), not_before=due)  # Adding the origin back may round down.


class WorkerProcess(Process):
    """A worker. Steps and copies touch memory as late as possible, to expose any missing hold."""

    def __init__(
        self,
        spec: WorkerTraits,
        model: Model,
        role: Role,
        hello: Hello,
        timeouts: Timeouts,
        world: World,
        network: Network,
        pools: dict[bytes, "WorkerProcess"],
        groups: "Groups",
        disks: Disks,
        failed_update: Update | None,
    ) -> None:
        """`pools` has every worker that has booted, by the description of its pool."""
        timeouts = replace(timeouts, step_s=spec.step_timeout_s or timeouts.step_s)
        bytes_per_token, description = CHUNK_BYTES // spec.chunk_tokens, hello.boot_id.encode()
        self.engine = Engine(
            role, spec.limits, timeouts, bytes_per_token, None, description, hello, failed_update
        )
        pools[description] = self
        super().__init__(self.engine, hello, world, network)
        self.spec = spec
        self.device = Device(spec.limits, spec.acceptance_rate, model)
        self.in_flight: list[Launch | Copy] = []
        self.is_stuck = False
        self.reader = Reader(self, world, network, self.feed, spec.copy_s, spec.can_cancel_reads)
        self.on_poison: Action = lambda: None
        self._pools = pools
        self._disks = disks
        self._step_jobs: deque[Launch | Action] = deque()  # the first is running
        self._abandoned: set[int] = set()
        self._copies_end_at = 0.0
        self._core_share = 1.0  # of the step that runs
        self._groups = groups
        self._is_waiting = False  # Its step has reached the exchange with its group.
        if problem := check_seats(spec.limits, self.device.seat_buffers):
            raise Violation(f"{self.name} cannot start: {problem}")
        if spec.group:
            rank = spec.group.index(self.name)
            member = Member(
                id=self.name, rank=rank, layout="", store=None if rank else hello.boot_id
            )
            self.run_soon(lambda: self.feed(JoinGroup(member, spec.group)))

    def _carry_out(self, effect: Effect) -> None:
        world, device = self._world, self.device
        match effect:
            case Launch():
                # A step must work in another address space, so the device gets only its bytes.
                launch = Launch(_STEP_DECODER.decode(msgpack.encode(effect.step)))
                self.in_flight.append(launch)
                self._on_step_thread(launch)
            case AbandonStep():
                self._abandoned.add(effect.id)
                if (
                    isinstance(running := self._step_jobs[0], Launch)
                    and running.step.id == effect.id
                ):
                    self._end_step_after(_LAYER_S, running)
            case ConnectGroup():
                connected = partial(self.feed, GroupConnected())
                connect = partial(self._groups.connect, self, effect.store, connected)
                world.after(world.jitter(_CONNECT_S), lambda: self.run(connect))
            case CheckStep():
                self.run_soon(lambda: self.feed(StepStalled(self._is_waiting, effect.id)))
            case OpenReader():
                self.reader.sources[effect.link] = self._pools[effect.description]
            case ReadKV():
                self.reader.begin(effect)
            case CloseReader():
                self.reader.close(effect.link)
            case StoreKV() | RestoreKV():
                self.in_flight.append(effect)
                start = max(self._copies_end_at, world.now)
                self._copies_end_at = start + world.jitter(self.spec.copy_s)
                world.at(self._copies_end_at, lambda: self.run(lambda: self._end_copy(effect)))
            case CompileGrammar():
                self._later(lambda: self._end_compile(effect.grammar))
            case LoadAdapter():
                device.adapters.pop(effect.slot, None)
                self._later(lambda: self._end_load(effect))
            case CheckWeights():
                self._later(lambda: self._end_check(effect))
            case DropGrammar():
                self._on_step_thread(lambda: device.grammars.remove(effect.grammar))
            case _:
                super()._carry_out(effect)

    def _on_step_thread(self, job: Launch | Action) -> None:
        self._step_jobs.append(job)
        if len(self._step_jobs) == 1:
            self._begin_step()

    def _begin_step(self) -> None:
        while self._step_jobs:
            if isinstance(job := self._step_jobs[0], Launch):
                duration_s = self._time_step(job.step)
                self._end_step_after(0 if job.step.id in self._abandoned else duration_s, job)
                return
            job()
            self._step_jobs.popleft()

    def _time_step(self, step: Step) -> float:
        """With shared cores, the traits give a prompt's time while the others claim the most."""
        spec, random = self.spec, self._world.random
        num_rows = sum(s.max_rows for s in step.slices)
        duration_s = self._world.jitter(spec.step_s) + num_rows * spec.row_s
        if spec.limits.num_sharing == 1:
            return duration_s
        self._core_share = share_of(spec.limits, step.core_weight, random.choice([0, MAX_WEIGHT]))
        return duration_s * share_of(spec.limits, 1, MAX_WEIGHT) / self._core_share

    def _end_step_after(self, seconds: float, launch: Launch) -> None:
        began_at = self._world.now
        self._world.after(seconds, lambda: self.run(lambda: self._exchange(launch, began_at)))

    def _exchange(self, launch: Launch, began_at: float) -> None:
        """The worker has done its own part of the step. In a group, it now waits for the others."""
        is_over = self._is_waiting or not self._step_jobs or self._step_jobs[0] is not launch
        if self.is_stuck or is_over:
            return  # It never ends, or it was abandoned and has got here already.
        if launch.step.id not in self._abandoned and self.device.computes(launch.step, POISON):
            self.on_poison()
            self.kill()
            return
        # A step that spans a freeze is measured as long, as it is on a real clock.
        self._is_waiting, own_s = True, self._world.now - began_at
        self._groups.exchange(self, launch.step, lambda: self._end_step(launch, own_s))

    def _end_step(self, launch: Launch, own_s: float) -> None:
        step, self._is_waiting = launch.step, False
        if step.id in self._abandoned:
            self._abandoned.remove(step.id)
            done = StepDone(self.device.abandon(step), 0)
        else:
            done = StepDone(self.device.run(step), own_s, self._core_share)
        self.in_flight.remove(launch)
        self._step_jobs.popleft()
        self._begin_step()
        self.feed(done)

    def _later(self, action: Action) -> None:
        self._world.after(self._world.jitter(self.spec.prepare_s), lambda: self.run(action))

    def _end_compile(self, grammar: str) -> None:
        self._on_step_thread(lambda: self.device.grammars.add(grammar))
        self.feed(GrammarCompiled(grammar))

    def _end_load(self, load: LoadAdapter) -> None:
        if load.adapter != BROKEN_ADAPTER:
            self.device.adapters[load.slot] = load.adapter
        self.feed(AdapterLoaded(load.slot, has_failed=load.adapter == BROKEN_ADAPTER))

    def _end_check(self, check: CheckWeights) -> None:
        version = self._disks.read(self.name, check.path, check.digest)
        if version and check.digest in (None, version.digest):
            self.feed(WeightsChecked(check.id, version))
        else:
            self.feed(WeightsChecked(check.id, None, "The files are not these weights."))

    def _end_copy(self, effect: Copy) -> None:
        self.in_flight.remove(effect)
        copy = self.device.store if isinstance(effect, StoreKV) else self.device.restore
        copy(effect.blocks, effect.slots)
        self.feed(CopyDone(effect.id))
