"""One rank's end of all handoffs."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import msgspec
from msgspec import Struct
from torch import Tensor

from baton.core.protocol.events import (
    CloseReader,
    ExpectReads,
    OpenReader,
    ReadDone,
    ReadKV,
    Transfer,
)
from baton.kernels.copies import CopyStream
from baton.transport.frames import LinkError
from baton.transport.kv.interface import Source, Transport
from baton.transport.kv.pages import Layout
from baton.transport.kv.pieces import Piece, match_pools

log = logging.getLogger(__name__)

# Two reads from each peer overlap, so that the wire is not idle while one sends its request.
_READS_AT_ONCE = 2


class RankPool(Struct, frozen=True):
    """A worker's `PoolInfo` is a list of these."""

    layout: Layout
    access: bytes


@dataclass(frozen=True)
class _Reader:
    """Each peer has its own threads, so a frozen one holds up no other."""

    sources: list[Source]  # by rank
    pieces: list[Piece]
    threads: ThreadPoolExecutor


class Endpoint:
    def __init__(
        self,
        layout: Layout,
        memory: Tensor,
        stream: CopyStream,
        transport: Transport,
        on_done: Callable[[ReadDone], None],
    ) -> None:
        """`on_done` may be called on any thread, including the one that calls `perform`."""
        self.pool = RankPool(layout, transport.access)
        self._transport = transport
        self._memory = memory
        self._stream = stream
        self._on_done = on_done
        self._readers: dict[str, _Reader] = {}  # by link

    def perform(self, effect: Transfer) -> None:
        """This never blocks."""
        match effect:
            case ExpectReads():
                self._transport.expect_reads()
            case OpenReader():
                try:
                    self._readers[effect.link] = self._open(effect)
                except (msgspec.DecodeError, LinkError) as error:
                    log.warning(f"The KV pool of {effect.link} cannot be read: {error}")
            case ReadKV() if effect.link not in self._readers:
                self._on_done(ReadDone(effect.id, "its KV pool cannot be read"))
            case ReadKV():
                reader = self._readers[effect.link]
                reading = reader.threads.submit(self._read, reader, effect)
                reading.add_done_callback(partial(self._report, effect.id))
            case CloseReader():
                self._close(effect.link)
            case _:
                assert_never(effect)

    def close(self) -> None:
        self._on_done = lambda done: None
        for link in list(self._readers):
            self._close(link)
        self._transport.close()

    def _open(self, effect: OpenReader) -> _Reader:
        ranks = msgspec.msgpack.decode(effect.description, type=list[RankPool])
        pieces = match_pools(self.pool.layout, [rank.layout for rank in ranks])
        sources = [self._transport.connect(effect.link, rank.access) for rank in ranks]
        return _Reader(sources, pieces, ThreadPoolExecutor(_READS_AT_ONCE, "read"))

    def _close(self, link: str) -> None:
        if reader := self._readers.pop(link, None):
            reader.threads.shutdown(wait=False, cancel_futures=True)
            for source in reader.sources:
                source.close()

    def _read(self, reader: _Reader, read: ReadKV) -> None:
        flat, can_reach = self._memory.view(-1), self._memory.is_cpu or self._transport.reaches_gpus
        for piece in (piece for piece in reader.pieces if piece.is_wanted(read)):
            source, spans = reader.sources[piece.rank], piece.find_spans(read)
            if piece.is_direct(read) and can_reach:
                source.read(piece.their_pool, spans, flat)
                continue
            buffer = self._stream.new_buffer(int(spans.lengths.sum()))
            source.read(piece.their_pool, spans.packed(), buffer)
            if piece.is_direct(read):
                self._stream.scatter(flat, spans.our_runs, buffer)
            else:
                piece.convert(buffer, read, self._memory, self._stream)

    def _report(self, id: int, reading: Future[None]) -> None:
        error = LinkError("it was cancelled") if reading.cancelled() else reading.exception()
        if error and not isinstance(error, LinkError):
            log.error("Internal error in a read of KV", exc_info=error)
        self._on_done(ReadDone(id, f"a read of its KV failed ({error})" if error else None))
