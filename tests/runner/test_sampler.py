"""Tokens and log-probabilities from a batch of logits."""

from unittest import mock

import pytest
import torch

from baton.core.protocol.step import NO_TOKEN, Sampling, Token
from baton.kernels.reference import ReferenceKernels
from baton.runner.sampler import sample

KERNELS = ReferenceKernels(torch.device("cpu"), torch.float32)
ROWS = [
    (Sampling(logprobs=3), 7),
    (Sampling(temperature=1.5, seed=1), 7),
    (Sampling(temperature=1.5, seed=2, logprobs=0), 9),
    (Sampling(temperature=0.8, top_p=0.7, logprobs=20), 1),
]


@pytest.fixture
def logits():
    return 3 * torch.randn(len(ROWS), 5003, generator=torch.Generator().manual_seed(0))


def sample_now(logits, rows):
    return sample(KERNELS, logits, rows).read()


def test_each_row_gets_the_log_probabilities_that_it_asked_for(logits):
    tokens = sample_now(logits, ROWS)
    for token, (sampling, _), row in zip(tokens, ROWS, logits.double().log_softmax(1), strict=True):
        if sampling.logprobs is None:
            assert token == Token(token.id)
            continue
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-5)
        best = row.topk(sampling.logprobs)
        assert [id_ for id_, _ in token.top_logprobs] == best.indices.tolist()
        assert [p for _, p in token.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-5)


def test_a_row_comes_out_bit_for_bit_the_same_alone_and_in_company_even_with_ties(logits):
    logits = logits.round().clamp(max=4)
    alone = [sample_now(logits[i : i + 1], [row])[0] for i, row in enumerate(ROWS)]
    assert sample_now(logits, ROWS) == alone


def test_a_row_of_nan_yields_no_token_and_spares_the_others(logits):
    expected = sample_now(logits, ROWS)
    logits[0, 5] = torch.nan
    assert sample_now(logits, ROWS) == [Token(NO_TOKEN), *expected[1:]]


def test_more_alternatives_than_tokens_yields_them_all():
    (token,) = sample_now(torch.tensor([[0.0, 2.0, 1.0]]), [(Sampling(logprobs=20), 0)])
    assert [id_ for id_, _ in token.top_logprobs] == [1, 2, 0]


def test_all_results_come_from_the_device_together(logits):
    with mock.patch.object(KERNELS, "download", wraps=KERNELS.download) as download:
        sample_now(logits, ROWS)
    download.assert_called_once()
