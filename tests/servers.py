"""Real workers and gateways on loopback, inside the test's process so that they start at once."""

from contextlib import AsyncExitStack, asynccontextmanager

from baton.api.served import ServedModel
from baton.core.protocol.events import AddWorker
from baton.host import ALONE, Neighbours
from baton.launch.local_ranks import LocalRanks
from baton.model.checkpoint import Checkpoint
from baton.server.gateway import open_gateway
from baton.server.worker import open_worker
from baton.settings import Settings
from baton.transport.listener import bind, url_of
from tests.client import Client, eventually

# Long deadlines, so that no timer can hide a missing release.
DEFAULTS = {
    "device": "cpu",
    "threads": 1,
    "num_kv_blocks": 1100,
    "min_remote_tokens": 16,
    "peer_timeout": 600,
    "step_timeout": 600,
    "cluster_secret": "secret",
    "check_invariants": True,
}


async def _hear_from_all(router):
    """Until then, a request would go to no prefill worker."""

    async def has_heard():
        return all(worker.link.is_up or worker.link.problem for worker in router.workers.values())

    await eventually(has_heard)


class Servers:
    def __init__(self, stack, model):
        self.drivers = []
        self._stack = stack
        self._model = model
        self._roles = {}

    def settings(self, **settings):
        return Settings(
            **DEFAULTS | {"model": str(self._model), "served_model_name": "tiny"} | settings
        )

    async def worker(self, role, prefill=(), sock=None, neighbours=ALONE, **settings):
        sock = sock or self._stack.enter_context(bind("127.0.0.1", 0))
        id = f"{role}-{list(self._roles.values()).count(role)}"
        self._roles[url_of(sock)] = role
        opening = open_worker(
            id,
            role,
            self.settings(**settings),
            sock,
            [w.url for w in prefill],
            lambda _: None,
            LocalRanks(),
            neighbours,
        )
        self.drivers += await self._stack.enter_async_context(opening)
        await _hear_from_all(self.drivers[-1]._machine)
        return await self._client(sock, settings)

    async def group(self, role, size=2, by_rank=None, **settings):
        """The members of a group that shares its experts. `by_rank` has settings for only one."""
        socks = [self._stack.enter_context(bind("127.0.0.1", 0)) for _ in range(size)]
        settings |= {"data_parallel_size": size, "enable_expert_parallel": True}
        members = []
        for rank, sock in enumerate(socks):
            place = Neighbours(member=rank, member_urls=tuple(map(url_of, socks)))
            own = settings | (by_rank or {}).get(rank, {})
            members.append(await self.worker(role, (), sock, place, **own))
        return members

    async def gateway(self, *workers, **settings):
        sock, values = bind("127.0.0.1", 0), self.settings(**settings)
        model = ServedModel(values, Checkpoint.find(values.model))
        added = [AddWorker(worker.url, self._roles[worker.url]) for worker in workers]
        shell = await self._stack.enter_async_context(open_gateway(values, model, sock, added))
        self.drivers.append(shell.driver)
        await _hear_from_all(shell.router)
        return await self._client(sock, settings)

    async def cluster(self, prefill=None, decode=None, **settings):
        """A gateway for one worker of each role; `prefill=False` turns the split off."""
        workers = [await self.worker("decode", **settings | (decode or {}))]
        if prefill is not False:
            workers.append(await self.worker("prefill", **settings | (prefill or {})))
        return await self.gateway(*workers, **settings)

    def unused_url(self):
        """Of a port that is ours, and refuses connections."""
        return url_of(self._stack.enter_context(bind("127.0.0.1", 0)))

    async def close(self):
        """As a process does once one of its drivers has exited."""
        self.drivers.clear()
        await self._stack.aclose()

    async def _client(self, sock, settings):
        client = Client(url_of(sock), settings.get("admin_key") or settings.get("api_key"))
        return await self._stack.enter_async_context(client)


@asynccontextmanager
async def open_servers(model):
    async with AsyncExitStack() as stack:
        servers = Servers(stack, model)
        yield servers
        problems = [d.exited.result() for d in servers.drivers if d.exited.done()]
        assert problems == [], problems
