"""A model with a paged KV cache, on one rank or on several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Adapter
from baton.errors import SetupError
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder
from baton.runner.batches import BlockTables, Span, make_pass
from baton.runner.ranks.blame import BusyClock
from baton.runner.ranks.exchange import ExpertExchange
from baton.runner.ranks.group import Group
from baton.runner.ranks.messages import Allocate, EndStep, JoinExchange, PutAdapter, RunBatch
from baton.runner.stage import Pass, Stage, never

_T = TypeVar("_T")


@dataclass(frozen=True)
class PendingStep(Generic[_T]):
    """Work that has left this rank. More may begin while it is in a pipeline's later stages."""

    finish: Callable[[], _T]  # on the step thread, after `wait`
    wait: Callable[[], None] = lambda: None  # on any one thread, in the order of the steps


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        tables: BlockTables,
        limits: Limits,
        kv_dtype: str,
        num_blocks: int,
        group: Group | None = None,
        *,
        is_draft: bool = False,
    ) -> None:
        self.decoder = decoder
        self._tables = tables
        self._group = group
        spec = decoder.shard.cache(decoder.spec, kv_dtype)
        if is_draft:
            spec, limits = spec.in_first_table(), replace(limits, num_host_blocks=0)
        self._stage = Stage(decoder, spec, limits, num_blocks)
        self.pool = self._stage.pool  # this rank's
        if group:
            group.call_all(Allocate(limits, kv_dtype, num_blocks))

    def begin(
        self, spans: list[Span], is_abandoned: Callable[[], bool] = never
    ) -> PendingStep[Tensor]:
        """Run this rank's share of a forward pass. Its logits are valid until the next pass.

        An abandoned pass stops after its present layer, unless other ranks take part in it.
        """
        work = make_pass(spans, self._tables)
        if self._group is None:
            logits = self._stage.run_whole(work, is_abandoned)
            return PendingStep(lambda: logits)
        self._group.tell_all(RunBatch.of(work))
        x, forward = self._stage.run_share(work, self._group.peers)
        if self.decoder.shard.num_stages == 1:
            return PendingStep(partial(self.decoder.logits, x, forward))
        x = torch.empty_like(x)
        return PendingStep(
            partial(self.decoder.logits, x, forward), partial(self._group.peers.take_back, x)
        )

    def drafter_hidden(self) -> Tensor:
        """What a trained drafter takes from each row of the last pass."""
        assert self._stage.newest is not None
        return self.decoder.drafter_hidden(self._stage.newest)

    def run_drafter(self, spans: list[Span], hidden: Tensor) -> Tensor:
        work = make_pass(spans, self._tables)
        work = Pass(work.batch, work.variants, is_draft=True)
        if self._group:
            self._group.tell_all(RunBatch.of(work))
        return self._stage.run_drafter(work, self._group.peers if self._group else None, hidden)

    def join_exchange(self, store: str, host: str, clock: BusyClock) -> None:
        """Connect each rank to the ranks of the other members that have its tensor shard."""
        if self._group:
            self._group.tell_all(JoinExchange(store, host))
        self._stage.exchange = ExpertExchange(self.decoder, store, host, clock)

    def end_step(self) -> float:
        """Serve any other members until the step ends. Returns the seconds that they added."""
        if (exchange := self._stage.exchange) is None:
            return 0.0
        if self._group:
            self._group.tell_all(EndStep())
        exchange.end_step()
        waited_s, exchange.waited_s = exchange.waited_s, 0.0
        return waited_s

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Read an adapter into a slot that no step uses. This runs beside the steps."""
        files = AdapterFiles.read(adapter.path)
        if files.digest != adapter.digest:
            raise SetupError(f"{adapter.path} has changed since it was loaded. Load it again.")
        self._stage.put_adapter(slot, files)
        if self._group:
            self._group.call_all(PutAdapter(slot, files))
