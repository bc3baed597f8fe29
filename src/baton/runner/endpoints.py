"""Opens a rank's KV pool to handoffs, with the transport that the settings name."""

from collections.abc import Callable

from baton.core.protocol.events import ReadDone
from baton.runner.pool import KVPool
from baton.settings import Settings
from baton.transport.kv.doors import Door
from baton.transport.kv.endpoint import Endpoint
from baton.transport.kv.interface import Transport
from baton.transport.kv.nixl import NixlTransport
from baton.transport.kv.pages import describe_pool
from baton.transport.kv.tcp import TcpTransport


def open_endpoint(
    settings: Settings,
    pool: KVPool,
    tensor_index: int,
    door: Door,
    on_done: Callable[[ReadDone], None],
) -> Endpoint:
    layout = describe_pool(pool.spec, pool.memory, pool.caches, tensor_index)
    transport: Transport
    if settings.kv_transport == "nixl":
        transport = NixlTransport(pool.memory, on_loopback=door.is_loopback)
    else:
        secret = settings.cluster_secret or ""
        transport = TcpTransport(pool.memory, pool.stream, secret, settings.peer_timeout, door)
    return Endpoint(layout, pool.memory, pool.stream, transport, on_done)
