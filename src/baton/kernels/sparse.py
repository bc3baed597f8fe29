"""Sparse attention in plain torch, as `choose_entries` and `attend_chosen` define it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from baton.kernels.steps import Entries

_MAX_ROWS = 32  # Each row gathers its own entries, so few are computed at once.


def choose_entries(
    queries: Tensor, weights: Tensor, keys: Entries, counts: Tensor, top_k: int
) -> Tensor:
    ids = counts.new_full((len(queries), top_k), -1, dtype=torch.int32)
    for rows in _cut_rows(keys):
        own = counts[rows, None]
        candidates = torch.arange(int(own.max()), device=own.device)
        read = keys.read(slice(rows.start, rows.start + 1), candidates[None])[0].float()
        by_head = (queries[rows].float() @ read.T).relu()
        scores = (by_head * weights[rows, :, None]).sum(dim=1).where(candidates < own, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort().values
        ids[rows, : best.shape[1]] = best.where(best < own, -1).int()
    return ids


def attend_chosen(
    queries: Tensor, sources: Sequence[tuple[Entries, Tensor]], scale: float, sinks: Tensor | None
) -> Tensor:
    mixed = torch.empty_like(queries)
    for rows in _cut_rows(sources[0][0]):
        read = torch.cat([entries.read(rows, ids[rows]) for entries, ids in sources], dim=1).float()
        is_chosen = torch.cat([ids[rows] >= 0 for _, ids in sources], dim=1)
        scores = (queries[rows].float() @ read.mT * scale).where(is_chosen[:, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], dim=2)
        mixed[rows] = (scores.softmax(dim=2)[..., : read.shape[1]] @ read).to(mixed.dtype)
    return mixed


def _cut_rows(entries: Entries) -> Iterator[slice]:
    """Runs of rows, each within one sequence."""
    for start, end in pairwise(entries.plan.batch.row_starts.tolist()):
        yield from (slice(at, min(at + _MAX_ROWS, end)) for at in range(start, end, _MAX_ROWS))
