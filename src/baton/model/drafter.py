"""Runs a trained drafter's layer. `DrafterSpec` says what it computes."""

import math
from typing import Any

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.model.parts.blocks import Block
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.parts.norms import normalize_each
from baton.model.spec import DrafterSpec, ModelSpec


class DrafterLayer:
    """Every tensor shard has its share of this."""

    def __init__(self, spec: DrafterSpec, load: Loader) -> None:
        self._mixer, self._ffn = (Block(block, load) for block in spec.layer.blocks)
        self._width = spec.hidden_size
        self.num_inputs = spec.hidden_size * (1 if spec.fusion else 3)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        """Write the KV of all rows, and return the outputs of the logit rows.

        A row of `x` is the residual stream, and then what the mixer reads if that is another thing.
        """
        stream = x[:, : self._width]
        read = x if self.num_inputs == self._width else x[:, self._width :].contiguous()
        y = (stream + self._mixer(read, forward)).index_select(0, forward.rows.logit_rows)
        return y + self._ffn(y, forward) if len(y) else y


class DrafterEnds:
    """What comes before and after the layer. Only rank 0 has it."""

    def __init__(self, model: ModelSpec, load: Loader, embedding: Any, head: Any) -> None:
        """It uses the model's embedding and head unless its checkpoint has its own."""
        assert model.drafter is not None
        self._spec = spec = model.drafter
        self._kernels, self._vocab_size, width = load.kernels, model.vocab_size, spec.hidden_size
        self._embedding_norm = load.norm(spec.embedding_norm)
        self._hidden_norm, self._norm = load.norm(spec.hidden_norm), load.norm(spec.final_norm)
        self._tap_norms = [list(map(load.norm, norms)) for norms in spec.tap_norms]
        self._merge = spec.merge and Linear(spec.merge, load)
        self._fusion = spec.fusion and Linear(spec.fusion, load)
        is_alike, count = width == model.hidden_size, spec.head_size or model.vocab_size
        if load.has("embed_tokens.weight") or not is_alike:
            embedding = load.table("embed_tokens", width)
        if load.has("lm_head.weight") or not is_alike or count != model.vocab_size:
            head = load.table("lm_head", width, count)
        self._embedding, self._head, self._token_ids = embedding, head, None
        if load.has("d2t") or count != model.vocab_size:
            ids = load.take("d2t", count) + torch.arange(count)  # The file has the differences.
            if ids.min() < 0 or ids.max() >= model.vocab_size:
                raise SetupError("The drafter's d2t names tokens that the model does not have.")
            self._token_ids = ids.to(load.kernels.device)

    def merge(self, taps: Tensor, forward: Forward) -> Tensor:
        """The hidden state that stands for what the model has computed."""
        for norms in self._tap_norms:
            pairs = zip(taps.chunk(len(norms), dim=1), norms, strict=True)
            taps = torch.cat([normalize_each(self._kernels, *pair).clone() for pair in pairs], 1)
        return self._merge(taps, forward).clone() if self._merge else taps

    def prepare(self, hidden: Tensor, forward: Forward) -> Tensor:
        """The layer's input. The tokens of `forward` are those that follow each row's position."""
        kernels = self._kernels
        embedded = kernels.embed(self._embedding, forward.rows.tokens)
        embedded = kernels.normalize(embedded, self._embedding_norm).clone()
        normed = kernels.normalize(hidden, self._hidden_norm)
        if self._fusion:
            return self._fusion(torch.cat([embedded, normed], dim=1), forward).clone()
        return torch.cat([normed if self._spec.starts_normed else hidden, embedded, normed], dim=1)

    def finish(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Logits over the model's vocabulary, and the hidden state for one more guess."""
        normed = self._kernels.normalize(outputs, self._norm)
        logits = self._kernels.logits(normed, self._head)
        if self._token_ids is not None:
            whole = logits.new_full((len(logits), self._vocab_size), -math.inf)
            logits = whole.index_copy_(1, self._token_ids, logits)
        return logits, normed.clone() if self._spec.feeds_normed else outputs
