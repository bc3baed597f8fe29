"""What a worker's shell needs to be a member of a group that shares its experts."""

import socket

from yarl import URL

from baton.core.protocol.events import JoinGroup
from baton.core.protocol.messages import Member
from baton.errors import SetupError
from baton.host import Neighbours
from baton.runner.ranks.collectives import open_store
from baton.runner.runner import Runner


class Membership:
    def __init__(self, id: str, neighbours: Neighbours, runner: Runner) -> None:
        rank, urls = neighbours.member, neighbours.member_urls
        self.host = URL(urls[rank]).host or ""  # where the other members reach this machine
        # Groups on different machines may all have the same URLs on loopback.
        is_local = self.host in ("localhost", "::1") or self.host.startswith("127.")
        self.group_name = f"{urls[0]} on {socket.gethostname()}" if is_local else urls[0]
        address = None
        if rank == 0:
            try:
                self._store, port = open_store(self.host)
            except OSError as error:
                raise SetupError(
                    f"Cannot listen on {self.host}: {error.strerror}. A member's own "
                    "--data-parallel-url must name an address of its machine."
                ) from error
            address = f"{self.host}:{port}"
        # The handshake of each link has compared the members' weights already.
        kernels, shard = runner.decoder.kernels.name, runner.decoder.shard
        layout = (
            f"tensor-parallel size {shard.tensor_size} on {kernels} kernels in [{' '.join(urls)}]"
        )
        self.joining = JoinGroup(Member(id=id, rank=rank, layout=layout, store=address), urls)
