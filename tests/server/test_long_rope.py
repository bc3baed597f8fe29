"""With long rope, transformers rotates a whole sequence differently once it is long enough."""

import pytest
import torch

from tests.client import token_prompt
from tests.tiny import load_oracle, write_checkpoint

SHORT_CONTEXT = 48
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "original_max_position_embeddings": SHORT_CONTEXT,
}


@pytest.mark.parametrize(("family", "num_pairs"), [("phi3", 6), ("llama", 8)])
@pytest.mark.parametrize("settings", [{}, {"speculative_tokens": 3, "kernels": "reference"}])
async def test_sequences_match_transformers_below_across_and_beyond_the_short_context(
    servers, tmp_path, family, num_pairs, settings
):
    factors = {
        "short_factor": [1 + i / 10 for i in range(num_pairs)],
        "long_factor": [1.5 + 2 * i for i in range(num_pairs)],
    }
    options = {"original_max_position_embeddings": SHORT_CONTEXT, "sliding_window": None}
    write_checkpoint(tmp_path, family, rope_parameters=LONG_ROPE | factors, **options)
    client = await servers.cluster(model=str(tmp_path), kv_cache_dtype="float32", **settings)
    oracle = load_oracle(tmp_path)
    for length in (36, 44, 48, 49, 70):  # All share a prefix, which is cached in both forms.
        tokens = (token_prompt(5) * 14)[:length]
        choice = await client.generate(tokens, 8, logprobs=0, temperature=0)
        for id, logprob in zip(
            choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True
        ):
            with torch.no_grad():
                expected = oracle(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
            assert logprob == pytest.approx(expected[id].item(), abs=1e-3), (length, len(tokens))
            tokens.append(id)
    assert (await client.idle())["decode-0"]["handoffs"]["completed"] >= 2
