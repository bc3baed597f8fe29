"""Keeps one worker running on a Ray cluster."""

import time
from collections.abc import Callable

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from baton.errors import SetupError
from baton.host import Neighbours
from baton.launch.ray.actors import WorkerActor, measure_nodes, start_actor
from baton.launch.ray.memory import ClusterMemory
from baton.launch.supervisor import Supervisor, WorkerSpec


class RaySupervisor(Supervisor):
    """Ray restarts the actor, on another node if it must. This class has each new actor serve."""

    def __init__(self, spec: WorkerSpec, place: PlacementGroup, memory: ClusterMemory) -> None:
        self.id = spec.id
        self.role = spec.role
        self.member = spec.member
        self._settings = spec.settings
        self.place = place
        self._memory = memory
        self._actor = start_actor(WorkerActor, place, 0, max_restarts=-1)
        self._preferred_port = spec.preferred_port
        self._pid = 0
        self._is_running = self._was_killed = self._is_gone = False

    @property
    def pid(self) -> int:
        return self._pid

    async def find_place(self) -> None:
        bind = self._actor.bind.options(max_task_retries=-1)
        try:
            self.url, self._pid = await bind.remote(self._preferred_port)
            self._memory.place(self.id, self._settings, await measure_nodes(self.place))
        except RayError as error:
            raise SetupError(f"Ray cannot start {self.id}: {_last_line(error)}") from error

    def spawn(self, member_urls: tuple[str, ...] = ()) -> None:
        values, self.spawned_at = self._memory.settings_for(self.id).model_dump(), time.monotonic()
        neighbours = Neighbours(member=self.member, member_urls=member_urls)
        self._served = self._actor.serve.remote(
            self.id, self.role, values, self.place, neighbours, self.start
        )
        self._is_running, self._was_killed = True, False

    async def wait(self, on_progress: Callable[[float], None] = lambda fraction: None) -> str:
        try:
            return str(await self._served)
        except RayTaskError as error:
            return f"{self.id} failed: {_last_line(error)}"
        except RayError:
            if self._was_killed:
                return f"{self.id} was killed because it did not respond."
            return f"{self.id} or its node has died."
        finally:
            self._is_running = False

    def kill(self, pid: int) -> None:
        if self._is_running and pid == self._pid:
            self._was_killed = True
            ray.kill(self._actor, no_restart=False)

    def terminate(self) -> None:
        if not self._is_gone:
            self._is_gone = True
            ray.kill(self._actor)
            remove_placement_group(self.place)

    def retire(self) -> None:
        self.terminate()

    def reap(self) -> None:
        """Ray reaps its own processes."""


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]
