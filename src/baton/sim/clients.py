"""Sends requests, and checks every answer against Baton's promises."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice

from msgspec import structs

from baton.core.protocol.events import (
    CloseStream,
    Deliver,
    DeliverPromptLogprobs,
    Effect,
    OpenStream,
    StreamEnded,
)
from baton.core.protocol.messages import Abort, Generation, Outcome, Reason
from baton.core.router.policy import ClusterPolicy
from baton.core.router.router import Router
from baton.core.router.streams import MAX_LOSSES, MAX_STRIKES
from baton.sim.model import Model, expected_output, expected_prompt_logprobs, generate
from baton.sim.process import Process
from baton.sim.scenario import BROKEN_ADAPTER, POISON, Scenario, WorkerTraits
from baton.sim.world import Violation, World

_ROUNDING_S = 1e-6


@dataclass(eq=False)
class Client:
    stream: int
    generation: Generation
    gateway: Process
    opened_at: float
    fed_at: float  # the time of its last token, or of its opening
    room: int | None  # the limit that its gateway had to enforce, if it knew of a decode worker
    output: list[int] = field(default_factory=list)
    outcome: Outcome | None = None
    num_cached: int = 0
    ended_at: float = 0.0
    has_left: bool = False
    is_scored: bool = False
    expected: list[int] = field(default_factory=list)  # as many tokens as `output`
    oracle: Iterator[int] | None = None  # for the tokens after those
    first: "Client | None" = None  # its request's first choice, unless it is that itself
    version: str | None = None  # the weights that its request's replies have named so far

    @property
    def name(self) -> str:
        return self.generation.labels.response_id


class Clients:
    def __init__(self, world: World, scenario: Scenario) -> None:
        self.all: dict[int, Client] = {}  # by stream
        self.by_name: dict[str, Client] = {}
        self.aborts: list[Abort] = []  # all that operators have sent
        self.booted: list[WorkerTraits] = []  # every worker that has run, restarts included
        self.num_open = 0
        self.progressed_at = 0.0
        self.num_poison_deaths = 0
        self._world = world
        self._scenario = scenario
        self._streams = count(1)

    @property
    def _models(self) -> set[Model]:
        return {replace(self._scenario.model, weights=spec.weights) for spec in self.booted}

    @property
    def unfinished(self) -> list[Client]:
        return [client for client in self.all.values() if client.outcome is None]

    def open(
        self,
        gateway: Process,
        generation: Generation,
        sibling: int | None = None,
        version: str | None = None,
    ) -> Client:
        assert isinstance(gateway.machine, Router)
        stream = next(self._streams)
        now = self._world.now
        client = Client(stream, generation, gateway, now, now, _room(gateway.machine))
        client.first, client.version = self.all.get(sibling or 0), version
        self.all[stream] = self.by_name[client.name] = client
        self.num_open += 1
        self.progressed_at = self._world.now
        gateway.feed(OpenStream(stream, generation, sibling, version=version))
        if client.room is not None and _need(generation) > client.room and not client.outcome:
            raise Violation(f"{client.name} can never fit, and was not refused at the door")
        return client

    def leave(self, client: Client) -> None:
        client.has_left = True
        client.gateway.feed(CloseStream(client.stream, Outcome(Reason.CANCELLED)))
        if client.outcome is None:
            raise Violation(f"{client.name} goes on after its client left")

    def cut_off(self, gateway: Process) -> list[Client]:
        """Ends and returns the open clients of a gateway that has died."""
        orphans = [client for client in self.unfinished if client.gateway is gateway]
        for client in orphans:
            client.outcome, client.ended_at = Outcome(Reason.CANCELLED), self._world.now
            self.num_open -= 1
        return orphans

    def replay(self, gateway: Process, orphans: list[Client]) -> None:
        """Each client asks for its reply again, from the weights that began it."""
        for client in (orphan for orphan in orphans if orphan.name != "poison"):
            labels = structs.replace(client.generation.labels, response_id=f"{client.name}+")
            generation = structs.replace(client.generation, labels=labels)
            self.open(gateway, generation, version=(client.first or client).version)

    def observe(self, gateway: Process, event: object, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, DeliverPromptLogprobs):
                client = self.all[effect.stream]
                client.is_scored = True
                expected = [expected_prompt_logprobs(client.generation, m) for m in self._models]
                if client.output or effect.tokens not in expected:
                    raise Violation(f"{client.name} got wrong or late scores for its prompt")
            elif isinstance(effect, Deliver | StreamEnded):
                client = self.all[effect.stream]
                for fault in self._receive(client, effect):
                    raise Violation(f"{client.name} {fault}")

    def check_deadlines(self, thawed_at: float) -> None:
        """A frozen gateway can end nothing, so it has until it thaws."""
        for client in self.unfinished:
            due = max(client.opened_at + self._scenario.timeouts.request_s, thawed_at)
            if self._world.now > due + _ROUNDING_S and not client.gateway.is_frozen:
                raise Violation(f"{client.name} has outlived its deadline")

    def _receive(self, client: Client, effect: Deliver | StreamEnded) -> Iterator[str]:
        if client.outcome is not None:
            yield f"heard more after it had ended with {client.outcome.reason}"
        self.progressed_at = self._world.now
        client.output += [token.id for token in effect.tokens]
        is_new_count, client.num_cached = effect.num_cached != client.num_cached, effect.num_cached
        if effect.tokens:
            client.fed_at = self._world.now
            yield from self._check_tokens(client, effect.version)
        is_done = isinstance(effect, StreamEnded) and effect.outcome.reason is Reason.LENGTH
        if (
            effect.tokens or is_done
        ) and client.is_scored != client.generation.wants_prompt_logprobs:
            yield "got no scores for its prompt, or scores that it did not ask for"
        if is_new_count and effect.num_cached > (num_shared := self._count_shared(client)):
            yield f"is said to have {effect.num_cached} tokens cached, but shares {num_shared}"
        if isinstance(effect, StreamEnded):
            client.outcome, client.ended_at = effect.outcome, self._world.now
            self.num_open -= 1
            if not self._is_true(client, effect.outcome.reason):
                yield f"ended with {effect.outcome}, which is not so; it has {client.output}"

    def _check_tokens(self, client: Client, version: str | None) -> Iterator[str]:
        """All choices of a request come from the one version that they name."""
        if version is None:
            yield "got tokens that name no version"
            return
        first = client.first or client
        first.version = first.version or version
        if client.oracle is None:
            model = replace(self._scenario.model, weights=int(first.version.removeprefix("fp_")))
            client.oracle = generate(client.generation, model)
        client.expected += islice(client.oracle, len(client.output) - len(client.expected))
        if client.output != client.expected:
            yield f"got the wrong tokens: {client.output}, not {client.expected}"
        if version != first.version:
            yield f"got the wrong tokens: they are from {version}, and began from {first.version}"

    def _count_shared(self, client: Client) -> int:
        ours = client.generation
        if not client.num_cached:
            return 0
        return max(
            (
                _count_common(ours.prompt, g.prompt + expected_output(g, len(ours.prompt), m))
                for g in (other.generation for other in self.all.values())
                if g is not ours and (g.salt, g.adapter) == (ours.salt, ours.adapter)
                for m in self._models
            ),
            default=0,
        )

    def _is_true(self, client: Client, reason: Reason) -> bool:
        generation, scenario, output = client.generation, self._scenario, client.output
        limits = [worker.limits for worker in self.booted]
        sizes = [size for one in limits for size in (one.max_model_len, one.pool_tokens)]
        has_stopped = bool(output) and output[-1] in generation.stop_ids
        match reason:
            case Reason.STOP:
                return has_stopped
            case Reason.LENGTH if generation.max_tokens is None:
                # After a resume, it may already be longer than any worker that is left allows.
                length = len(generation.prompt) + len(output)
                is_cut = bool(scenario.faults) and length > min(sizes)
                return (length in sizes or is_cut) and not has_stopped
            case Reason.LENGTH:
                return len(output) == generation.max_tokens and not has_stopped
            case Reason.ABORT:
                return any(abort.matches(generation.labels) for abort in self.aborts)
            case Reason.CANCELLED:
                return client.has_left
            case Reason.INVALID:
                return _need(generation) > min(sizes) and not output
            case Reason.OVERLOADED:
                return len(self.all) > min(one.max_queued_requests for one in limits) and not output
            case Reason.DEADLINE:
                timeouts = scenario.timeouts
                due = min(client.opened_at + timeouts.request_s, client.fed_at + timeouts.queue_s)
                return self._world.now >= due - _ROUNDING_S
            case Reason.UNAVAILABLE | Reason.ERROR if self._must_serve(client):
                return False
            case Reason.UNAVAILABLE:
                is_unattended = not scenario.supervised or any(scenario.homes)
                is_too_long = len(generation.prompt) + len(output) >= min(sizes)
                is_bound = bool(
                    output or (client.first or client).version or generation.wants_prompt_logprobs
                )
                is_bound |= client.first is not None or any(
                    c.first is client for c in self.all.values()
                )
                has_versions = len(self._models) > 1 or "roll" in scenario.faults
                has_no_heir = (is_bound and has_versions) or (bool(output) and is_too_long)
                return bool(scenario.faults) and (is_unattended or has_no_heir)
            case Reason.ERROR if generation.adapter == BROKEN_ADAPTER:
                return not output
            case Reason.ERROR if scenario.faults == {"poison"} and len(scenario.homes) == 1:
                return POISON in generation.prompt
            case Reason.ERROR:
                return bool(scenario.faults)

    def _must_serve(self, client: Client) -> bool:
        """A roll of weights alone fails no request."""
        scenario, kinds = self._scenario, {kind for _, kind in self._scenario.troubles}
        router = client.gateway.machine
        assert isinstance(router, Router)
        return (
            scenario.faults == {"roll"}
            and not kinds & {"remove", "unlist"}
            and isinstance(router.policy, ClusterPolicy)
            and client.generation.adapter != BROKEN_ADAPTER
        )

    def count_poison_death(self) -> None:
        """Each try costs a decode worker and the prefill workers that it asks, at most two."""
        self.num_poison_deaths += 1
        is_only_fault = self._scenario.faults == {"poison"}
        if self.num_poison_deaths > 3 * (MAX_STRIKES if is_only_fault else MAX_LOSSES):
            raise Violation(f"one request has killed {self.num_poison_deaths} workers")


def _count_common(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    return next((index for index in range(length) if a[index] != b[index]), length)


def _need(generation: Generation) -> int:
    return len(generation.prompt) + (1 if generation.max_tokens is None else generation.max_tokens)


def _room(router: Router) -> int | None:
    pools = [worker.limits.pool_tokens for worker in router.streams.decoders if worker.limits]
    contexts = [worker.limits.max_model_len for worker in router.workers.values() if worker.limits]
    return min(pools + contexts) if pools else None
