"""Sends each row to the members of the group that hold its experts, and gets their outputs back.

The members of a group run one step together, but not the same passes. One may be idle, another may
skip its last layers, and a third may run its drafter several times. So an exchange does not assume
that all members are at the same layer. It is a *round* of three collectives:

1. Each member announces its layer, and how many rows it has for each expert.
2. The rows go to the members that hold their experts, which run them for the announced layer.
3. The outputs go back.

A member that has finished its own passes announces that, and goes on serving the others. The step
ends with the first round in which all have finished. Every member sees the same announcements, so
none can skip a collective or make one too many.

With tensor parallelism, the ranks with the same tensor shard form an exchange of their own.
"""

import time
from functools import partial

import torch
from torch import Tensor

from baton.model.decoder import Decoder
from baton.model.parts.experts import ExpertShare
from baton.runner.ranks.blame import BusyClock
from baton.runner.ranks.collectives import TIMEOUT, RankLost, dist, new_group

_FINISHED = -1  # in place of a layer


class MemberLost(RankLost):
    """A connection to another member has broken. The engine finds out which member was lost."""


class ExpertExchange:
    def __init__(self, decoder: Decoder, store: str, host: str, clock: BusyClock) -> None:
        """This blocks until all members have connected to `store`, which is HOST:PORT."""
        self.waited_s = 0.0  # the time that other members have added to this one's steps
        self._shares, self._waiting = decoder.expert_shares, partial(clock.waiting, MemberLost)
        shard, kernels, share = decoder.shard, decoder.kernels, next(iter(self._shares.values()))
        self._member, self._num_experts = shard.member, share.num_experts
        self._owned = [shard.experts_of(m, share.num_experts) for m in range(shard.num_members)]
        self._no_rows = torch.empty(0, share.width, dtype=kernels.dtype, device=kernels.device)
        clock.watch(kernels.device)
        store_host, _, port = store.rpartition(":")
        with self._waiting():
            client = dist.TCPStore(store_host, int(port), None, False, TIMEOUT)
            column = dist.PrefixStore(f"experts {shard.tensor_index}", client)
            self._group = new_group(column, shard.member, shard.num_members, host, kernels.device)

    def __call__(self, share: ExpertShare, x: Tensor, ids: Tensor) -> Tensor:
        """The output of each row's experts, as [row, choice, width]."""
        sorted_ids, order = ids.flatten().sort(stable=True)
        rows = x[order // ids.shape[1]]
        self._run_round(share.layer, sorted_ids.bincount(minlength=self._num_experts), rows)
        return torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)

    def end_step(self) -> None:
        """Serve the other members until all have finished the step."""
        waited_s, began_at = self.waited_s, time.monotonic()
        no_counts = self._no_rows.new_zeros(self._num_experts, dtype=torch.int64)
        while self._run_round(_FINISHED, no_counts, self._no_rows):
            pass
        self.waited_s = waited_s + time.monotonic() - began_at

    def _run_round(self, layer: int, counts: Tensor, rows: Tensor) -> bool:
        """Replace `rows`, which are sorted by expert, with their outputs. False if all are done."""
        own = torch.cat([counts.new_tensor([layer]), counts])
        announced, began_at = [torch.empty_like(own) for _ in self._owned], time.monotonic()
        with self._waiting():
            self._group.allgather([announced], [own]).wait()
            layers, all_counts = torch.stack(announced).cpu().split([1, self._num_experts], dim=1)
        self.waited_s += time.monotonic() - began_at
        if (layers == _FINISHED).all():
            return False
        sent = [int(all_counts[self._member, experts].sum()) for experts in self._owned]
        wanted = all_counts[:, self._owned[self._member]]  # [member, expert of ours]
        sizes = wanted.sum(dim=1)
        served = rows.new_empty(int(sizes.sum()), rows.shape[1])
        with self._waiting():
            self._group.alltoall_base(served, rows, sizes.tolist(), sent).wait()
        ids = torch.arange(wanted.shape[1]).repeat(len(wanted)).repeat_interleave(wanted.flatten())
        self._serve(served, ids, layers.flatten().repeat_interleave(sizes))
        with self._waiting():
            self._group.alltoall_base(rows, served, sent, sizes.tolist()).wait()
        return True

    def _serve(self, rows: Tensor, ids: Tensor, layers: Tensor) -> None:
        for layer in layers.unique().tolist():
            chosen = (layers == layer).nonzero().flatten()
            rows[chosen] = self._shares[layer].run(rows[chosen], ids[chosen].to(rows.device))
