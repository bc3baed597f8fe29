"""A model with a paged KV cache, on one rank or on several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from msgspec.structs import replace
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Adapter
from baton.errors import SetupError
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder
from baton.model.parts.forward import never
from baton.runner.batches import BlockTables, Span, make_pass
from baton.runner.ranks.blame import BusyClock
from baton.runner.ranks.exchange import ExpertExchange
from baton.runner.ranks.group import Group
from baton.runner.ranks.messages import Allocate, EndStep, JoinExchange, PutAdapter, RunBatch, Start
from baton.runner.stage import Pass, Stage

_T = TypeVar("_T")


@dataclass(frozen=True)
class PendingStep(Generic[_T]):
    """Work that a GPU or a pipeline's later stages are still doing. More may begin meanwhile."""

    finish: Callable[[], _T]  # on the step thread, after `wait`
    wait: Callable[[], object] = lambda: None  # on any one thread, in the order of the steps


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
            spec, limits = spec.in_first_table(), replace(limits, num_host_blocks=0, max_loras=0)
        self._stage = Stage(decoder, spec, limits, num_blocks)
        self.pool, self.sampled = self._stage.pool, self._stage.sampled  # this rank's
        self.drafter_hidden: Tensor | None = None  # what a trained drafter takes from the last pass
        if group:
            group.call_all(Allocate(limits, kv_dtype, num_blocks))
            group.tell_all(Start())
        self._stage.start(group.peers if group else None)

    def begin(
        self, spans: list[Span], is_abandoned: Callable[[], bool] = never
    ) -> PendingStep[Tensor]:
        """Run this rank's share of a forward pass. Its logits are valid until the next pass.

        An abandoned pass stops after its present layer, unless other ranks take part in it.
        """
        work = make_pass(spans, self._tables)
        if self._group:
            self._group.tell_all(RunBatch.of(work))
        logits, hidden = self._stage.run(work, is_abandoned)
        if logits is not None:
            self.drafter_hidden = hidden
            return PendingStep(lambda: logits)
        assert self._group is not None and hidden is not None
        x, wait = self._group.peers.take_back(hidden)
        logit_rows = self.decoder.kernels.upload(work.batch.logit_rows)
        return PendingStep(partial(self.decoder.logits, x, logit_rows), wait)

    def run_drafter(self, spans: list[Span], hidden: Tensor) -> Tensor:
        work = Pass(make_pass(spans, self._tables).batch, is_draft=True)
        if self._group:
            self._group.tell_all(RunBatch.of(work))
        return self._stage.run_drafter(work, hidden)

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
