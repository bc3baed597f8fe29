"""Turns logits into tokens and log-probabilities."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash
from torch import Tensor

from baton.core.protocol.step import NO_TOKEN, Sampling, Token
from baton.kernels.interface import Backend, SamplingParams

_MIN_TEMPERATURE = 1e-5  # Below this, sampling is greedy.
_MIN_TOP_P = 1e-30  # Smaller values would round to zero in float32.


@dataclass(frozen=True)
class Sampled:
    """Tokens that the device may still be computing."""

    ids: Tensor  # on the device
    wait: Callable[[], list[Tensor]]  # for the ids and the scores, in host memory
    num_tops: dict[int, int]  # for each row with log-probabilities, how many alternatives

    def read(self) -> list[Token]:
        ids, *scores = self.wait()
        tokens = [Token(token) for token in ids.tolist()]
        own, ranks, top_ids, top = ([r for t in scores[i::4] for r in t.tolist()] for i in range(4))
        for i, (row, num_top) in enumerate(self.num_tops.items()):
            if tokens[row].id != NO_TOKEN:
                alternatives = tuple(zip(top_ids[i], top[i], strict=True))[:num_top]
                tokens[row] = Token(tokens[row].id, own[i], alternatives, ranks[i])
        return tokens


def sample(
    kernels: Backend,
    logits: Tensor,
    rows: list[tuple[Sampling, int]],
    raw: Tensor | None = None,
    given: dict[int, int] | None = None,
) -> Sampled:
    """One token for each row of `logits`, given its parameters and the token's position.

    If a logits processor has edited `logits`, `raw` holds the originals, from which the
    log-probabilities come. `given` maps a row to a token that is already known, such as a prompt
    token; that row is not sampled and only gets log-probabilities.
    """
    raw = logits if raw is None else raw
    vocab_size = logits.shape[1]
    keys = [0 if _is_greedy(s) else _key(s, position) for s, position in rows]
    params = SamplingParams(
        temperature=np.array([0 if _is_greedy(s) else s.temperature for s, _ in rows], np.float32),
        top_k=np.array([min(s.top_k or vocab_size, vocab_size) for s, _ in rows], np.int32),
        top_p=np.array([max(s.top_p, _MIN_TOP_P) for s, _ in rows], np.float32),
        keys=np.array(keys, np.uint64).view(np.uint32).reshape(-1, 2),
    )
    ids = kernels.sample(logits, params)
    if given:
        where, known = (kernels.upload(np.array(list(part))) for part in (given, given.values()))
        ids[where] = known.to(ids.dtype).where(ids[where] != NO_TOKEN, NO_TOKEN)
    num_tops = {row: s.logprobs for row, (s, _) in enumerate(rows) if s.logprobs is not None}
    # A row that is scored alone is summed, and has its ties broken, in the same way whatever else
    # is in the batch. On a GPU that costs several launches for each row.
    is_alone = kernels.is_deterministic or logits.is_cpu or not num_tops
    groups = [[row] for row in num_tops] if is_alone else [list(num_tops)]
    scores = []
    for group in groups:
        chosen = kernels.upload(np.array(group))
        scores += _score(raw[chosen], ids[chosen], max(num_tops[row] for row in group))
    return Sampled(ids, kernels.download([ids, *scores]), num_tops)


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1


def _key(sampling: Sampling, position: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<qqq", sampling.seed, sampling.choice, position))


def _score(logits: Tensor, ids: Tensor, num_top: int) -> list[Tensor]:
    """For each row: its token's log-probability and rank, the likeliest ids, and theirs."""
    logprobs = logits.log_softmax(dim=1)
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    own = logprobs.gather(1, ids.clamp(min=0)[:, None])[:, 0]  # NO_TOKEN is negative.
    return [own, (logprobs > own[:, None]).sum(dim=1) + 1, top.indices, top.values]
