"""The logits of trained drafters against transformers' MTP model and the speculators library."""

import pytest
import torch

from baton.core.protocol.step import NewSeat, Sampling, Slice, Step
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings
from tests.client import token_prompt
from tests.drafters import (
    convert_to_original,
    read_tensors,
    write_eagle3,
    write_mtp,
    write_tensors,
)
from tests.model.logprobs import are_close
from tests.quantized import change_config
from tests.steps import scatter_blocks
from tests.tiny import load_oracle, write_checkpoint

PROMPT, NUM_DRAFTS = token_prompt(50), 3


def load(model, **settings):
    defaults = {"device": "cpu", "threads": 1, "kv_cache_dtype": "float32", "num_kv_blocks": 64}
    settings = Settings(model=str(model), max_model_len=100, **defaults | settings)
    return load_runner(settings, Checkpoint.find(settings.model))[0]


def draft(runner):
    """Run a prompt in two chunks and then three steps with drafts. Returns what the last drafted.

    That is the tokens before its drafts, and the logits of each draft.
    """
    ends, logits = runner.decoder.drafter_ends, []
    finish = ends.finish

    def record(outputs):
        result = finish(outputs)
        logits.append(result[0][0].clone())
        return result

    ends.finish = record
    blocks = scatter_blocks(runner.cache_spec, 80, runner.limits.block_size)
    new = NewSeat(seat=1, tokens=PROMPT, num_prompt_tokens=len(PROMPT), sampling=Sampling())
    runner.run(Step(admitted=(new,), slices=(Slice(1, blocks, 0, 19),)))
    results, tokens = runner.run(Step(slices=(Slice(1, blocks, 19, 31, True),))), PROMPT.copy()
    for _ in range(3):
        tokens += [token.id for token in results[0].tokens]
        results = runner.run(Step(slices=(Slice(1, blocks, len(tokens) - 1, 1, True, NUM_DRAFTS),)))
    assert len(logits) == 3 * NUM_DRAFTS
    return tokens, torch.stack(logits[-NUM_DRAFTS:])


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize(
    "family",
    [
        *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "deepseek_v32"),
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe"),
    ],
)
@torch.no_grad()
def test_mtp_matches_transformers(tmp_path, family, kernels):
    model, mtp = write_mtp(tmp_path, family)
    tokens, logits = draft(load(tmp_path, speculative_method="mtp", kernels=kernels))
    hidden = model.get_decoder()(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    for own in logits:
        positions, following = torch.arange(1, len(tokens))[None], torch.tensor([tokens[1:]])
        output = mtp.forward_layer(0, hidden, positions, None, input_ids=following)[:, -1:]
        assert are_close(own, model.lm_head(output)[0, 0])
        hidden, tokens = torch.cat([hidden, output], dim=1), [*tokens, int(own.argmax())]


@torch.no_grad()
def assert_matches_speculators(runner, model, drafter, taps):
    tokens, logits = draft(runner)
    states = load_oracle(model)(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    hidden = torch.cat([states.hidden_states[tap] for tap in taps], dim=2)
    # The library drafts from every position at once, and takes the later tokens as the drafts.
    following = torch.tensor([tokens[1:] + logits.argmax(dim=1).tolist()])
    hidden, expected = torch.nn.functional.pad(hidden, (0, 0, 0, NUM_DRAFTS)), []
    drafter.lm_head.register_forward_hook(lambda *io: expected.append(io[2][0, len(tokens) - 2]))
    drafter(hidden, following, torch.zeros_like(following), ttt_steps=NUM_DRAFTS)
    ids = torch.arange(len(expected[0])) + (0 if drafter.d2t is None else drafter.d2t)
    assert are_close(logits[:, ids], torch.stack(expected))
    assert logits.isfinite().sum() == NUM_DRAFTS * len(ids)


@pytest.mark.parametrize(
    ("family", "kernels", "options"),
    [
        ("llama", "cpu", {}),
        ("llama", "reference", {"norm_before_residual": True, "norm_before_fc": True}),
        ("deepseek_v3", "cpu", {"fc_norm": True, "norm_output": True, "draft_vocab_size": 259}),
        ("qwen3_5_text", "cpu", {"layer_type": "qwen3"}),
        ("mistral", "cpu", {"layer_options": {"num_key_value_heads": 1, "attention_bias": True}}),
    ],
)
def test_eagle3_matches_speculators(tmp_path, family, kernels, options):
    model, folder = write_checkpoint(tmp_path / "model", family), tmp_path / "drafter"
    drafter = write_eagle3(folder, eagle_aux_hidden_state_layer_ids=[1, 0], **options)
    runner = load(model, speculative_model=str(folder), kernels=kernels)
    assert_matches_speculators(runner, model, drafter, [1, 0])


@pytest.mark.parametrize(("named", "taps"), [(None, [2, 4, 5]), ([1, 3, 6], [2, 4, 7])])
def test_eagle3_in_its_original_layout_matches_speculators(tmp_path, named, taps):
    model, folder = write_checkpoint(tmp_path / "model", num_hidden_layers=8), tmp_path / "drafter"
    drafter = write_eagle3(folder)
    convert_to_original(folder)
    change_config(folder, eagle_config={"eagle_aux_hidden_state_layer_ids": named})
    drafter.embed_tokens = load_oracle(model).get_input_embeddings()
    assert_matches_speculators(load(model, speculative_model=str(folder)), model, drafter, taps)


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"speculative_method": "mtp"}, "Cannot use --speculative-method mtp"),
        ("deepseek_v3", {"speculative_method": "mtp"}, "saved without its mtp layer"),
        ("qwen3_5", {"speculative_method": "mtp"}, "saved without its mtp layer"),
        ("glm4_moe", {"speculative_method": "mtp", "pipeline_parallel_size": 2}, "in one stage"),
        ("llama", {"speculative_method": "eagle3"}, "needs a --speculative-model"),
        ("llama", {"speculative_method": "ngram", "speculative_model": "x"}, "takes no"),
    ],
)
def test_a_method_that_cannot_work_is_refused(tmp_path, family, settings, words):
    with pytest.raises(SetupError, match=words):
        load(write_checkpoint(tmp_path, family), **settings)


def test_an_eagle3_drafter_that_does_not_fit_is_refused(tmp_path, tiny_model):
    def assert_refused(words, model=tiny_model, drafter=tmp_path):
        with pytest.raises(SetupError, match=words):
            load(model, speculative_method="eagle3", speculative_model=str(drafter))

    assert_refused("not an EAGLE-3 drafter", drafter=tiny_model)
    write_eagle3(tmp_path)
    assert_refused(r"reads the layers \[2, 1, -1\], and the model has 2")
    change_config(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    assert_refused("hidden size is 64, not 32", write_checkpoint(tmp_path / "a", hidden_size=32))
    tensors = read_tensors(tmp_path)
    write_tensors(tmp_path, tensors | {"d2t": tensors["d2t"] * 9})
    assert_refused("d2t names tokens")
    write_tensors(tmp_path, tensors | {"gate.weight": torch.ones(2)})
    assert_refused(r"gate\.weight is not supported")
    (tmp_path / "model.safetensors").unlink()
    torch.save({"fc.weight": print}, tmp_path / "pytorch_model.bin")
    assert_refused("not a file of plain tensors")
