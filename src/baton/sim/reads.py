"""A stand-in for the transports, whose reads can be late, torn, or never end.

A read copies in two halves whatever the peer's pool holds at those moments, with no help
from the peer's engine. If the peer has reused the blocks halfway, the read is torn and still
reports success.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from baton.core.protocol.events import ReadDone, ReadKV
from baton.sim.device import Device
from baton.sim.network import Host, Network
from baton.sim.world import World

_RETRY_S = 0.1


class Peer(Host, Protocol):
    device: Device

    @property
    def is_frozen(self) -> bool: ...


@dataclass(eq=False)
class _Read:
    effect: ReadKV
    source: Peer
    position: int
    is_hung: bool


class Reader:
    def __init__(
        self,
        owner: Peer,
        world: World,
        network: Network,
        on_done: Callable[[ReadDone], None],
        duration_s: float,
        can_cancel: bool,
    ) -> None:
        self.reads: list[_Read] = []
        self.sources: dict[str, Peer] = {}  # by link
        self.hangs = False  # Reads that begin now hang, until `release`.
        self.num_to_fail = 0
        self.before_read: Callable[[str], None] = lambda link: None
        self._owner = owner
        self._world = world
        self._network = network
        self._on_done = on_done
        self._duration_s = duration_s
        self._can_cancel = can_cancel  # TCP can, and NIXL cannot.

    def begin(self, effect: ReadKV) -> None:
        read = _Read(effect, self.sources[effect.link], effect.offer.start, self.hangs)
        self.reads.append(read)
        self._later(0, partial(self.before_read, effect.link))
        self._later(self._world.jitter(self._duration_s / 2), lambda: self._advance(read))

    def close(self, link: str) -> None:
        source = self.sources.pop(link, None)
        for read in self.reads:
            if read.source is source and self._can_cancel:
                self._later(0, partial(self._end, read, "it was cancelled"))

    def release(self) -> None:
        """Let the hung reads land, however long ago they were given up."""
        for read in self.reads:
            if read.is_hung:
                read.is_hung = False
                self._later(0, partial(self._advance, read))

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        self._world.after(seconds, lambda: self._owner.run(action))

    def _advance(self, read: _Read) -> None:
        """Copy the first half of the tokens, or the rest."""
        source, offer = read.source, read.effect.offer
        if read not in self.reads or read.is_hung:
            return
        is_cut_off = not self._network.connects(self._owner.name, source.name)
        if source.is_frozen or source.is_silent or is_cut_off:
            self._later(_RETRY_S, lambda: self._advance(read))
        elif not source.is_alive:
            self._end(read, "it closed the connection")
        elif read.position == offer.start and offer.end - offer.start > 1:
            self._copy(read, (offer.start + offer.end) // 2)
            self._later(self._world.jitter(self._duration_s / 2), lambda: self._advance(read))
        elif self.num_to_fail:
            self.num_to_fail -= 1
            self._end(read, "its checksum is wrong")
        else:
            self._copy(read, offer.end)
            self._copy_state(read)
            self._spoil_rest_of_page(read)
            self._end(read, None)

    def _copy(self, read: _Read, end: int) -> None:
        effect, theirs, ours = read.effect, read.source.device, self._owner.device
        for start, source, target in zip(
            effect.starts, effect.offer.blocks.tables, effect.blocks.tables, strict=True
        ):
            first = max(start, read.position)
            kv = theirs.read(theirs.pad(source, start), first, end)
            ours.write(ours.pad(target, start), first, kv)
        read.position = end

    def _copy_state(self, read: _Read) -> None:
        if target := read.effect.blocks.state:
            state = read.source.device.read_state(read.effect.offer.blocks.state)
            self._owner.device.write(target, 0, state)

    def _spoil_rest_of_page(self, read: _Read) -> None:
        """Between equal block sizes whole pages are copied, even past the offer's end."""
        effect, ours = read.effect, self._owner.device
        if (size := ours.block_size) == read.source.device.block_size:
            for start, target in zip(effect.starts, effect.blocks.tables, strict=True):
                table = ours.pad(target, start)
                ours.spoil(table, max(start, effect.offer.end), len(table) * size)

    def _end(self, read: _Read, problem: str | None) -> None:
        if read in self.reads:
            self.reads.remove(read)
            effect, ours = read.effect, self._owner.device
            if problem:
                ours.scramble(list(effect.blocks.state))
                for start, target in zip(effect.starts, effect.blocks.tables, strict=True):
                    ours.spoil(ours.pad(target, start), start, effect.offer.end)
            self._on_done(ReadDone(effect.id, problem))
