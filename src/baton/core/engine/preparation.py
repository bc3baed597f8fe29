"""Orders grammar compiles and adapter loads off the step thread, so that no other request waits.

Either can take seconds. Meanwhile the request is PREPARING: it holds no seat and no blocks, and
later requests pass it. When the work is done it is WAITING again, at its old place in the queue.

A grammar is compiled when its request arrives, and is kept while any request has it. An adapter is
loaded when its request reaches the head of the queue, because adapter slots are few and go in the
queue's order.
"""

from collections import Counter
from collections.abc import Container

from baton.core.engine.adapters import AdapterSlots
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import CompileGrammar, DropGrammar, EngineEffect, LoadAdapter
from baton.core.protocol.limits import Limits
from baton.core.protocol.state import Phase, Wait

MAX_COMPILING = 2  # Each takes a core from the steps.
_MAX_UNUSED = 16  # This many unused grammars stay compiled for later requests.


class Preparation:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        table: RequestTable,
        slots: AdapterSlots,
    ) -> None:
        self.compiling: set[str] = set()
        self.compiled: set[str] = set()
        self.num_users: Counter[str] = Counter()  # unfinished requests, by grammar
        self.loading: set[int] = set()  # adapter slots
        self._unused: dict[str, None] = {}  # compiled grammars, the longest unused first
        self._context = context
        self._table = table
        self._slots = slots
        self._preparing = table.in_phase[Phase.PREPARING]
        self._max_in_use = limits.num_seats

    def note_arrival(self, request: Request) -> None:
        if (grammar := request.grammar) is None:
            return
        self.num_users[grammar] += 1
        self._unused.pop(grammar, None)
        if grammar not in self.compiled:
            self._table.move(request, Phase.PREPARING)

    def note_ending(self, request: Request) -> None:
        if (grammar := request.grammar) is None:
            return
        self.num_users[grammar] -= 1
        if not self.num_users[grammar]:
            del self.num_users[grammar]
            self._retire(grammar)

    def start_compiles(self) -> None:
        """Compile grammars in the order of their requests.

        Once as many are in use as there are seats, a request gets its grammar only if it would be
        the next to be admitted. That bounds their memory, and a new grammar still cannot starve.
        """
        queues = (self._table.in_phase[phase] for phase in (Phase.WAITING, Phase.FOLLOWING))
        heads = [queue[0].order_key for queue in queues if queue]
        for request in self._preparing:
            num_in_use = len(self.compiling) + len(self.compiled) - len(self._unused)
            is_behind = any(head < request.order_key for head in heads)
            if len(self.compiling) == MAX_COMPILING or (
                is_behind and num_in_use >= self._max_in_use
            ):
                return
            grammar = request.grammar
            if grammar and grammar not in self.compiling and grammar not in self.compiled:
                self.compiling.add(grammar)
                self._context.emit(CompileGrammar(grammar))

    def end_compile(self, grammar: str) -> None:
        self.compiling.remove(grammar)
        self.compiled.add(grammar)
        for request in [r for r in self._preparing if r.grammar == grammar]:
            self._table.move(request, Phase.WAITING)
        if grammar not in self.num_users:
            self._retire(grammar)

    def await_adapter(self, request: Request, kept: Container[str | None]) -> Wait | None:
        """What the request's adapter lacks: a slot, or the end of its load. None if it is loaded.

        During the load the request is PREPARING. No adapter in `kept` loses its slot to it.
        """
        if (adapter := request.adapter) is None:
            return None
        if (slot := self._slots.find(adapter.digest, kept)) is None:
            return Wait.ADAPTER_SLOT
        if self._slots.digests[slot] != adapter.digest:
            self._slots.take(slot, adapter.digest)  # The load is the slot's first user.
            self.loading.add(slot)
            self._context.emit(LoadAdapter(slot, adapter))
        if slot not in self.loading:
            return None
        self._table.move(request, Phase.PREPARING)
        return Wait.ADAPTER

    def end_load(self, slot: int, *, has_failed: bool) -> list[Request]:
        """Returns the requests that cannot run, because the load has failed."""
        digest = self._slots.digests[slot]
        self.loading.remove(slot)
        self._slots.give_back(slot)
        users = [r for r in self._preparing if r.adapter and r.adapter.digest == digest]
        users = [r for r in users if not self.lacks_grammar(r)]
        if has_failed:
            self._slots.clear(slot)
            return users
        for request in users:
            self._table.move(request, Phase.WAITING)
        return []

    def lacks_grammar(self, request: Request) -> bool:
        return request.grammar is not None and request.grammar not in self.compiled

    def _retire(self, grammar: str) -> None:
        if grammar in self.compiled:
            self._unused[grammar] = None
        if len(self._unused) > _MAX_UNUSED:
            oldest = next(iter(self._unused))
            del self._unused[oldest]
            self.compiled.remove(oldest)
            self._context.emit(DropGrammar(oldest))
