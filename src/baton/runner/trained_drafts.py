"""Drafts with a layer that was trained for it: MTP or EAGLE-3.

The layer's KV at position p comes from the model's hidden state at p and from token p + 1. It is
one more layer of the model's cache, so it is cached, offloaded and handed off with the rest. The
layer must therefore run over every row that counts, on prefill workers too, before the step ends.

For example, a step runs position 9 and samples token 10. The layer then runs position 9, and its
output is kept. The next step samples draft 11 from that output. For draft 12, the layer runs
position 10 on its own output and draft 11. That KV is only a guess, and is written again once the
model has run position 10.
"""

from itertools import accumulate

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.runner.batches import Span
from baton.runner.drafts import Drafter, Wants
from baton.runner.paged import PagedModel
from baton.runner.sampler import sample
from baton.runner.seats import SeatState


class TrainedDrafter(Drafter):
    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self._model, self._ends = model, model.decoder.drafter_ends
        self._kernels = kernels = model.decoder.kernels
        assert model.decoder.spec.drafter is not None
        shape = limits.num_seats, model.decoder.spec.drafter.hidden_size
        self._outputs = torch.zeros(shape, dtype=kernels.dtype, device=kernels.device)
        self._lengths: dict[int, int] = {}  # by seat: the tokens that its output comes after

    @property
    def seat_buffers(self) -> dict[str, int]:
        return {"drafter outputs": len(self._outputs)}

    def observe(self, passed: list[tuple[SeatState, Span]]) -> None:
        spans, rows = [], list[int]()
        first_rows = accumulate((len(span.tokens) for _, span in passed), initial=0)
        for (state, span), first in zip(passed, first_rows, strict=False):
            # The rows of rejected drafts have no next token, and so drop out.
            if following := state.tokens[span.start + 1 : span.start + 1 + len(span.tokens)]:
                count = len(following)
                if is_level := span.start + 1 + count == len(state.tokens):
                    self._lengths[span.seat] = len(state.tokens)
                last = range(count - is_level, count)
                spans.append(Span(span.seat, span.start, following, last, span.variant))
                rows += range(first, first + count)
        if spans:
            assert self._model.drafter_hidden is not None
            outputs = self._model.run_drafter(spans, self._model.drafter_hidden[self._at(rows)])
            self._outputs[self._at([span.seat for span in spans if span.logit_rows])] = outputs
            self._kernels.download([])()

    def propose(self, wants: Wants) -> list[list[int]]:
        """Each draft is sampled with the random numbers that the model will use in its place."""
        drafts: dict[SeatState, list[int]] = {state: [] for state, _ in wants}
        wants = [(s, count) for s, count in wants if self._lengths.get(s.seat) == len(s.tokens)]
        outputs = self._outputs[self._at([state.seat for state, _ in wants])]
        while wants:
            logits, hidden = self._ends.finish(outputs)
            rows = [
                (replace(s.sampling, logprobs=None), len(s.tokens) + len(drafts[s]))
                for s, _ in wants
            ]
            spans, kept = [], []
            for index, token in enumerate(sample(self._kernels, logits, rows).read()):
                (state, count), position = wants[index], rows[index][1]
                drafts[state].append(token.id)
                if token.id >= 0 and len(drafts[state]) < count:
                    spans.append(
                        Span(state.seat, position - 1, [token.id], range(1), state.variant)
                    )
                    kept.append(index)
            if wants := [wants[index] for index in kept]:
                outputs = self._model.run_drafter(spans, hidden[self._at(kept)])
        return list(drafts.values())

    def release(self, seat: int) -> None:
        self._lengths.pop(seat, None)

    def warm_up(self, lengths: list[tuple[SeatState, int]]) -> None:
        self._lengths |= {state.seat: len(state.tokens) for state, _ in lengths}
        self.propose([(state, 1) for state, _ in lengths])

    def _at(self, indices: list[int]) -> Tensor:
        return self._kernels.upload(np.array(indices, np.int64))
