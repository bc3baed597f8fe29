"""Plays a workload on one split in the simulator, and measures it as `baton bench` would."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple, cast

from msgspec.structs import asdict, replace

from baton.bench.results import Run, Sample
from baton.bench.summary import Summary, summarize
from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request
from baton.core.engine.gauge import window_for
from baton.core.protocol.events import AddWorker, Deliver, Effect, OpenStream, Send, StreamEnded
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.messages import Call, Hello, Reason, Role, SetRole
from baton.core.router.policy import ClusterPolicy
from baton.core.router.router import Router
from baton.plan.cores import SimulatedCores
from baton.plan.profile import Capacity, Profile
from baton.plan.worker import TimedToken, TimedWorker
from baton.sim.network import Network
from baton.sim.process import Process
from baton.sim.scenario import make_generation
from baton.sim.world import World

_HOP_S = 0.0002
_NEVER_S = 1e12  # Nothing fails here, and heartbeats would outnumber all other events.
_BLOCKS_IN_A_PROMPT = 16  # on average, once blocks are merged
_LEAST_BLOCKS = 256
_LEAST_SPAN = 8
_LEAST_IN_A_QUARTER = 25
_GROWTH = 1.4  # A queue that grows evenly gives 2.3.
_LEAST_LAG = 0.02  # of the span; a load 4% beyond capacity gives that


class Split(NamedTuple):
    num_prefill: int
    num_decode: int

    def __str__(self) -> str:
        return f"{self.num_prefill} + {self.num_decode}"


def all_splits(num_workers: int) -> list[Split]:
    """Each split with at least one decode worker. The first has no prefill worker."""
    return [Split(count, num_workers - count) for count in range(num_workers)]


class Switch(NamedTuple):
    at_s: float  # since the load began
    worker: str
    role: Role


@dataclass(frozen=True)
class Question:
    profile: Profile
    name: str
    lane: Lane
    targets_ms: dict[str, float]
    kv_bytes_per_s: float
    is_steady: bool = False  # True for a sample of an endless load; False for a trace.

    @property
    def span_s(self) -> float:
        """The length of the load's schedule; 0 for a closed loop, which has none."""
        return 0.0 if self.lane.num_clients else self.lane.requests[-1].at_s


class Figures(Summary, kw_only=True):
    falls_behind: bool

    @property
    def goodput(self) -> float:
        return self.request_goodput or 0.0


def figures_of(question: Question, run: Run) -> Figures:
    """A split that keeps up with a schedule has its goodput over that schedule's span.

    Over the whole run, the last request's luck would decide between close splits.
    """
    lane, span_s = question.lane, question.span_s
    falls_behind = question.is_steady and span_s > 0 and _falls_behind(run.requests, span_s)
    figures = Figures(**asdict(summarize(run)), falls_behind=falls_behind)
    if span_s and not falls_behind:
        figures.request_goodput = (figures.attainment or 0) * len(lane.requests) / span_s
    return figures


def _falls_behind(samples: list[Sample], span_s: float) -> bool:
    """Whether the last quarter waits far longer than the second. The first finds idle workers."""
    served = sorted((s for s in samples if not s.error), key=lambda sample: sample.sent_s)
    if (count := len(served) // 4) < _LEAST_IN_A_QUARTER:
        return False
    for token in (0, -1):
        early_ms, late_ms = (
            fmean(sample.chunks_ms[token] for sample in quarter)
            for quarter in (served[count : 2 * count], served[-count:])
        )
        if late_ms > _GROWTH * early_ms and late_ms - early_ms > 1000 * _LEAST_LAG * span_s:
            return True
    return False


class Trial:
    def __init__(
        self,
        question: Question,
        split: Split,
        *,
        peer_timeout_s: float = _NEVER_S,
        auto_balance: bool = False,
    ) -> None:
        """With a peer timeout, workers send the gateway the heartbeats that auto-balance needs."""
        profile = question.profile
        self._question = question
        self._peer_s = peer_timeout_s
        self.switches: list[Switch] = []
        self._world = World(0, traced=False)
        self._network = Network(self._world, _HOP_S)
        self._streams = count(1)
        self._block_ids: dict[int, int] = {}  # A trace's block ids may not fit into a token.
        self._samples: list[Sample] = []
        self._open: dict[int, Sample] = {}  # by stream
        self._due: deque[Request] = deque()  # requests that wait for a client of a closed loop

        router = Router(
            _timeouts(profile.decode),
            profile.decode.max_queued_requests,
            ClusterPolicy(),
            auto_balance=auto_balance,
        )
        hello = replace(_hello("gateway"), peer_timeout_s=peer_timeout_s)
        self._gateway = Process(router, hello, self._world, self._network)
        self._gateway.observers.append(self._receive)
        if auto_balance:
            self._gateway.observers.append(self._record_switches)
        self._mean_length = fmean(shape_of(r).length for r in question.lane.requests)
        num_measured = profile.workers_sharing_cores
        self._cores = SimulatedCores(sum(split), num_measured) if num_measured > 1 else None
        self._num_sharing = sum(split) if self._cores else 1
        self.workers = [
            *(self._add(f"prefill-{i}", "prefill") for i in range(split.num_prefill)),
            *(self._add(f"decode-{i}", "decode") for i in range(split.num_decode)),
        ]
        self._world.run(1.0)  # The links come up.
        self._start_s = self._world.now

    def play(self) -> Run:
        requests, world = self._question.lane.requests, self._world
        for request in requests:
            world.after(request.at_s, partial(self._arrive, request))
        world.run(_NEVER_S, until=lambda: len(self._samples) == len(requests))
        return Run(
            label="plan",
            workload=self._question.name,
            url="",
            model=self._question.profile.model,
            date="",
            targets_ms=self._question.targets_ms,
            duration_s=max(world.now - self._start_s, _HOP_S),
            requests=self._samples,
        )

    def _add(self, name: str, role: Role) -> TimedWorker:
        profile = self._question.profile
        capacity = profile.prefill if role == "prefill" else profile.decode
        limits = _limits(profile, capacity, self._mean_length)
        hello = _hello(name, replace(limits, num_sharing=self._num_sharing))
        send_s = profile.kv_bytes_per_token / self._question.kv_bytes_per_s
        worker = TimedWorker(
            role,
            hello,
            _timeouts(capacity),
            profile.costs,
            send_s,
            self._cores,
            self._world,
            self._network,
        )
        worker.engine.gauge.window_s = window_for(self._peer_s)
        self._gateway.feed(AddWorker(name, role))
        return worker

    def _arrive(self, request: Request) -> None:
        self._due.append(request)
        self._send_next()

    def _send_next(self) -> None:
        if not self._due or len(self._open) == self._question.lane.num_clients:
            return
        request, stream = self._due.popleft(), next(self._streams)
        sample = Sample(
            sent_s=self._world.now,
            max_tokens=request.output_len,
            prompt_tokens=shape_of(request).length,
        )
        self._open[stream] = sample
        prompt = self._tokens(shape_of(request), stream)
        event = OpenStream(stream, make_generation(str(stream), prompt, request.output_len))
        self._world.after(self._question.profile.request_s, lambda: self._gateway.feed(event))

    def _tokens(self, shape: Shape, stream: int) -> list[int]:
        """Prompts agree in their shared blocks, and nowhere else."""
        tokens: list[int] = []
        for id, length in shape.blocks:
            tokens += [self._block_ids.setdefault(id, len(self._block_ids) + 1)] * length
        return tokens + [-stream] * (shape.length - len(tokens))

    def _record_switches(self, gateway: Process, event: Any, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send(link=worker, message=Call(command=SetRole(role=role))):
                    self.switches.append(Switch(self._world.now - self._start_s, worker, role))

    def _receive(self, gateway: Process, event: Any, effects: list[Effect]) -> None:
        for effect in effects:
            if not isinstance(effect, Deliver | StreamEnded):
                continue
            sample = self._open[effect.stream]
            tokens, sent_s = cast(tuple[TimedToken, ...], effect.tokens), sample.sent_s
            sample.chunks_ms += [1000 * (token.at_s - sent_s) for token in tokens]
            if isinstance(effect, StreamEnded):
                sample.output_tokens, sample.cached_tokens = (
                    len(sample.chunks_ms),
                    effect.num_cached,
                )
                if effect.outcome.reason is not Reason.LENGTH:
                    sample.error = effect.outcome.message
                self._samples.append(self._open.pop(effect.stream))
                self._send_next()


def shape_of(request: Request) -> Shape:
    assert isinstance(request.prompt, Shape)
    return request.prompt


def total_tokens(request: Request) -> int:
    return shape_of(request).length + request.output_len


def _hello(name: str, limits: Limits | None = None) -> Hello:
    return Hello(
        id=name, boot_id=name, pid=0, fingerprint={}, peer_timeout_s=_NEVER_S, limits=limits
    )


def _timeouts(capacity: Capacity) -> Timeouts:
    return Timeouts(
        queue_s=capacity.queue_timeout,
        request_s=capacity.request_timeout,
        peer_s=_NEVER_S,
        step_s=_NEVER_S,
        shutdown_s=_NEVER_S,
    )


def _limits(profile: Profile, capacity: Capacity, mean_length: float) -> Limits:
    """Long prompts get fewer and larger blocks, since each block takes time to simulate."""
    wanted = int(mean_length / _BLOCKS_IN_A_PROMPT / capacity.block_size)
    exact = profile.limits(capacity)
    # A window or a state must still span several blocks, or rounding would add to its memory.
    spans = [exact.blocks_for(window) for window in exact.windows if window]
    spans += [exact.state_blocks] if exact.state_blocks else []
    most = min(wanted, capacity.num_kv_blocks // _LEAST_BLOCKS, *(n // _LEAST_SPAN for n in spans))
    return profile.limits(capacity, 1 << (max(1, most).bit_length() - 1))
