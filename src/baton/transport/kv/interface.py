"""What a transport must do: copy pages from a peer's pool, with no help from that peer's engine."""

from typing import Protocol

from torch import Tensor

from baton.transport.kv.pages import Layout, Spans


class Source(Protocol):
    """One rank of a peer. Several threads may read from it at once."""

    def read(self, pool: Layout, spans: Spans, memory: Tensor) -> None:
        """Copy these spans of the peer's pool to the flat bytes of `memory`, or raise `LinkError`.

        Either way, this must not return while anything may still write to `memory`.
        """

    def close(self) -> None:
        """End the reads in progress, if that is possible. This must not block."""


class Transport(Protocol):
    access: bytes  # what a peer's `connect` needs to know of this rank
    reaches_gpus: bool  # whether `Source.read` can write to GPU memory

    def connect(self, url: str, access: bytes) -> Source:
        """`url` is that of the peer's worker. This must not block."""

    def expect_reads(self) -> None: ...

    def close(self) -> None: ...
