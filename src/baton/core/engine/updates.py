"""A worker's part in a change of weights. `core/router/rollout.py` describes the whole."""

from collections.abc import Callable

from msgspec.structs import replace

from baton.core.protocol.context import Context
from baton.core.protocol.events import CheckWeights, EngineEffect, WeightsChecked
from baton.core.protocol.facts import Target, Version
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Hello, Reply, Update

_CHECK = ("check", None)


class Updates:
    def __init__(
        self,
        context: Context[EngineEffect],
        timeouts: Timeouts,
        hello: Hello | None,
        failed: Update | None,
        announce: Callable[[], None],
    ) -> None:
        """`failed` is the update that this worker has just tried, before it fell back."""
        self.state = failed
        self._context = context
        self._timeouts = timeouts
        self._version = hello.version if hello else None
        self._origin = hello.origin if hello else None
        self._announce = announce
        self._checks: dict[int, Callable[[WeightsChecked], None]] = {}

    @property
    def is_reloading(self) -> bool:
        return self.state is not None and self.state.phase == "reloading"

    def check_for_operator(self, path: str, link: str, call_id: int) -> None:
        def reply(checked: WeightsChecked) -> None:
            self._context.send(
                link, Reply(call_id, version=checked.version, problem=checked.problem)
            )

        self._check(path, None, reply)

    def end_check(self, checked: WeightsChecked) -> None:
        self._checks.pop(checked.id)(checked)

    def follow(self, target: Target) -> None:
        """Gets ready for the cluster's version. The worker serves on until it is told to reload."""
        if self.is_reloading or (self.state and self.state.is_for(target)):
            return
        self._context.deadlines.clear(_CHECK)
        is_current = self._version is None or self._version.digest == target.version.digest
        if is_current or self._origin not in target.origins:
            if self.state:
                self._set(None)
            return
        checking = Update("checking", target.id, target.version)

        def settle(problem: str | None) -> None:
            # A check that was overdue still counts when it ends.
            if self.state and self.state.is_for(target) and not self.is_reloading:
                self._context.deadlines.clear(_CHECK)
                self._set(
                    replace(checking, phase="failed" if problem else "ready", problem=problem)
                )

        self._set(checking)
        self._check(target.version.path, target.version.digest, lambda done: settle(done.problem))
        timeout_s = self._timeouts.load_s
        overdue = f"Reading them has taken more than {timeout_s:g} s (--load-timeout)."
        self._context.after(timeout_s, _CHECK, lambda: settle(overdue))

    def is_ready_for(self, digest: str) -> bool:
        state = self.state
        return state is not None and state.phase == "ready" and state.version.digest == digest

    def begin_reload(self) -> None:
        """A member that is not ready must still restart with its group, on the weights it has."""
        self._context.deadlines.clear(_CHECK)
        if self.state and self.state.phase == "ready":
            self.state = replace(self.state, phase="reloading")
        else:
            assert isinstance(self._version, Version)
            self.state = Update("reloading", "", self._version)

    def cancel_reload(self) -> None:
        if self.is_reloading:
            self.state = None

    def _check(self, path: str, digest: str | None, then: Callable[[WeightsChecked], None]) -> None:
        self._checks[id := self._context.mint_id()] = then
        self._context.emit(CheckWeights(id, path, digest))

    def _set(self, state: Update | None) -> None:
        self.state = state
        self._announce()
