"""The collectives of workers that share their experts, and the checks on such groups."""

import re
from dataclasses import dataclass, field
from typing import Any

from baton.core.protocol.events import Effect, Exit, Launch, LinkDown, Received
from baton.core.protocol.messages import MemberState
from baton.core.protocol.step import Step
from baton.sim.process import Process, WorkerProcess
from baton.sim.scenario import Scenario
from baton.sim.world import Action, Violation

_CLEAR_FAULTS = {"crash", "stick", "poison"}  # After these, it is certain who is to blame.


@dataclass
class _Collective:
    """As in a real collective, calls are paired by their order alone, and nothing ends a wait."""

    members: list[WorkerProcess] = field(default_factory=list)
    waiting: list[tuple[WorkerProcess, Action]] = field(default_factory=list)
    has_work: bool = True

    def enter(self, worker: WorkerProcess, then: Action) -> None:
        self.waiting.append((worker, then))
        if len(self.waiting) < len(worker.spec.group):
            return
        if not self.has_work:
            raise Violation(f"the group of {worker.name} ran a step that nobody needed")
        released, self.waiting, self.has_work = self.waiting, [], False
        for member, action in released:
            member.run_soon(action)


class Groups:
    def __init__(self, scenario: Scenario) -> None:
        self._knows_culprits = scenario.faults <= _CLEAR_FAULTS
        self._by_store: dict[str, _Collective] = {}
        self._by_member: dict[WorkerProcess, _Collective] = {}

    def connect(self, worker: WorkerProcess, store: str, then: Action) -> None:
        collective = self._by_member[worker] = self._by_store.setdefault(store, _Collective())
        collective.members.append(worker)
        collective.enter(worker, then)

    def exchange(self, worker: WorkerProcess, step: Step, then: Action) -> None:
        if not worker.spec.group:
            then()
            return
        self._by_member[worker].has_work |= bool(step.slices)
        self._by_member[worker].enter(worker, then)

    def is_whole(self, worker: WorkerProcess) -> bool:
        """False for a member that outlives another, however healthy it claims to be."""
        collective = self._by_member.get(worker)
        return not collective or all(member.is_alive for member in collective.members)

    def check_blame(self, worker: Process, event: Any, effects: list[Effect]) -> None:
        """A group that has formed names the member that died or stuck, and no bystander."""
        assert isinstance(worker, WorkerProcess)
        problems = [e.problem for e in effects if isinstance(e, Exit) and e.problem]
        if not (problems and worker.spec.group and worker.engine.lockstep.is_formed):
            return
        members = self._by_member[worker].members
        named = [m for m in members if m.name in re.findall(r"[\w-]+", problems[0])]
        has_culprit = any(m.is_stuck or not (m.is_alive or m.has_exited) for m in named)
        if not has_culprit and (self._knows_culprits or "is stuck" in problems[0]):
            raise Violation(f"{worker.name} blames no culprit: {problems[0]}")


class KeepingStepCheck:
    """A member never keeps its group waiting, even for a while, and never outlives the group."""

    def __init__(self) -> None:
        self._num_launched = 0
        self._announced: dict[str, int] = {}  # the steps of each other member, by its link

    def __call__(self, worker: Process, event: Any, effects: list[Effect]) -> None:
        assert isinstance(worker, WorkerProcess)
        self._num_launched += sum(isinstance(effect, Launch) for effect in effects)
        if isinstance(event, Received) and isinstance(event.message, MemberState):
            self._announced[event.link] = event.message.num_steps
        if not worker.engine.lockstep.is_formed or any(isinstance(e, Exit) for e in effects):
            return
        if isinstance(event, LinkDown) and event.link in self._announced:
            raise Violation(f"{worker.name} goes on without a member of its group")
        is_behind = self._num_launched < max(self._announced.values(), default=0)
        if is_behind and not any(isinstance(work, Launch) for work in worker.in_flight):
            raise Violation(f"{worker.name} keeps its group waiting")
