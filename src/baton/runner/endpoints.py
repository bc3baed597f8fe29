"""Opens a rank's KV pool to handoffs, with the transport that the settings name."""

from collections.abc import Callable

from baton.core.protocol.events import ReadDone
from baton.runner.pool import KVPool
from baton.settings import Settings
from baton.transport.kv.doors import Door
from baton.transport.kv.endpoint import Endpoint
from baton.transport.kv.interface import Transport
from baton.transport.kv.nixl import NixlTransport
from baton.transport.kv.pages import find_regions
from baton.transport.kv.tcp import TcpTransport


def open_endpoint(
    settings: Settings,
    pool: KVPool,
    tensor_index: int,
    door: Door,
    on_done: Callable[[ReadDone], None],
) -> Endpoint:
    regions = find_regions(pool.spec, pool.planes, tensor_index)
    transport: Transport
    if settings.kv_transport == "nixl":
        transport = NixlTransport(regions, on_loopback=door.is_loopback)
    else:
        secret = settings.cluster_secret or ""
        transport = TcpTransport(regions, pool.stream, secret, settings.peer_timeout, door)
    return Endpoint(regions, pool.stream, transport, on_done)
