"""GGUF files: their architectures, tokenizers, parts and refusals."""

import shutil

import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type
from huggingface_hub import constants

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.tokenizer import Tokenizer
from tests.gguf_files import FAMILIES, convert, write_gguf
from tests.model.logprobs import are_close, baton_logprobs, oracle_logprobs
from tests.model.test_hub import NAME, repository  # noqa: F401 (a fixture)
from tests.tiny import REAL_MODEL, load_oracle, write_sentencepiece_checkpoint

TEXTS = [
    "the baton is passed on",
    "  It's 12345 +  67 \n\n\tnaïve 世界 🙂 ",
    "a<s> b</s><|im_end|>c<|endoftext|>",
    "",
]


def open_tokenizer(model):
    checkpoint = Checkpoint.find(str(model))
    return Tokenizer(checkpoint, read_config(checkpoint).vocab_size)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_matches_transformers(tmp_path, family):
    def mixed(name):
        return Type.Q5_0 if "v_proj" in name or "up_proj" in name else Type.Q8_0

    model, twin = write_gguf(tmp_path, family, mixed)
    expected = oracle_logprobs(load_oracle(twin))
    assert are_close(baton_logprobs(model, kernels="reference"), expected)
    # Rounded activations now and then change a router's choice, and Gemma's norms magnify them.
    # The random Qwen3.5 MoE magnifies any rounding four times as much, that of float32 too.
    bound = 0.25 if family == "qwen3_5_moe_text" else 0.12
    assert (baton_logprobs(model) - expected).abs().mean() < bound


def test_the_attention_factor_of_yarn_is_ignored_as_in_llama_cpp(tmp_path):
    def change(writer):
        writer.add_rope_scaling_yarn_attn_factor(0.878)

    model, twin = write_gguf(tmp_path, "qwen3-yarn", Type.F16, change)
    assert are_close(baton_logprobs(model), oracle_logprobs(load_oracle(twin)))


def test_another_type_is_dequantized_with_a_notice(tmp_path, caplog):
    model, twin = write_gguf(tmp_path, kind=Type.Q3_K, hidden_size=256, intermediate_size=256)
    assert are_close(baton_logprobs(model, dtype="float32"), oracle_logprobs(load_oracle(twin)))
    assert "no kernels for Q3_K, so those tensors are dequantized" in caplog.text


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_the_tokenizer_is_the_one_that_the_file_was_made_from(tmp_path, kind):
    if kind == "sentencepiece":
        source = write_sentencepiece_checkpoint(tmp_path / "source")
    else:
        source = Checkpoint.find(REAL_MODEL).weight_files()[0].parent
    convert(source, tmp_path / "model.gguf", Type.F16)
    ours, theirs = open_tokenizer(tmp_path / "model.gguf"), open_tokenizer(source)
    if kind == "byte level":  # transformers ignores the file's rule that splits digits off first.
        file = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        theirs.pretrained.backend_tokenizer.pre_tokenizer = file.pre_tokenizer
    # transformers gives a text that begins with a space no further one; SentencePiece does.
    for text in TEXTS if kind == "byte level" else [text.strip() for text in TEXTS[:2]]:
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text, add_special_tokens=True)
        assert list(map(ours.bytes_of, ids)) == list(map(theirs.bytes_of, ids))
    assert (ours.digest, ours.special_ids) == (theirs.digest, theirs.special_ids)
    assert ours.eos_ids >= theirs.eos_ids
    assert ours.pretrained.chat_template == theirs.pretrained.chat_template
    assert ours.grammar_vocabulary().vocab_size == ours.vocab_size


def test_the_file_gives_sampling_defaults_and_the_end_of_a_turn(tmp_path):
    def change(writer):
        writer.add_sampling_temp(0.7)
        writer.add_eot_token_id(2)

    defaults = Checkpoint.find(str(write_gguf(tmp_path, change=change)[0]))
    assert defaults.read_json("generation_config.json") == {
        "temperature": 0.7,
        "eos_token_id": [1, 2],
    }


def test_a_split_file_is_read_from_its_first_part(tmp_path):
    whole, twin = write_gguf(tmp_path, kind=Type.F16)
    convert(twin, tmp_path / "a.gguf", Type.F16, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("a-*"))
    assert baton_logprobs(first).equal(baton_logprobs(whole))
    with pytest.raises(SetupError, match="Give the first part"):
        Checkpoint.find(str(second))
    third.unlink()
    with pytest.raises(SetupError, match=r"a-00003-of-00003.gguf: No such file"):
        Checkpoint.find(str(first))


def set_entry(key, value):
    return lambda writer: writer.add_string(key, value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_entry("general.architecture", "mamba"), "architecture 'mamba' is not supported"),
        (set_entry("general.type", "adapter"), "of the type 'adapter', and not a model"),
        (set_entry("tokenizer.ggml.pre", "viking"), "tokenizer.ggml.pre 'viking' is not"),
        (set_entry("tokenizer.ggml.model", "rwkv"), "tokenizer.ggml.model 'rwkv' is not"),
        (set_entry("llama.block_count", "2"), "llama.block_count is no int"),
        (lambda w: w.add_final_logit_softcapping(30.0), "llama.final_logit_softcapping' is not"),
        (lambda w: w.add_causal_attention(False), "llama.attention.causal False is not"),
        (lambda w: w.add_rope_freq_base(-1.0), "llama.rope.freq_base -1.0 is not"),
        (lambda w: w.add_layer_norm_rms_eps(np.nan), "layer_norm_rms_epsilon nan is not"),
        (lambda w: (w.add_expert_count(4), w.add_expert_used_count(0)), "expert_used_count 0 is"),
        (lambda w: w.add_block_count(3), "tensors for 2 layers, and not for 3"),
        (lambda w: w.add_feed_forward_length(64), r"has shape \[96, 64\]; its metadata implies"),
        (lambda w: w.add_tensor("blk.0.ssm_a", np.ones(4, np.float32)), "blk.0.ssm_a is not"),
        (lambda w: w.add_tensor("x", np.ones(4, np.int8)), "I8 is not supported"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, change, message):
    model, _ = write_gguf(tmp_path, change=change)
    with pytest.raises(SetupError, match=message):
        open_tokenizer(model)
        baton_logprobs(model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "not a GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "in little-endian"),
        (lambda data: data[:900], "ends within its header"),
        (lambda data: data[:-100], "cut short, since tensor"),
    ],
)
def test_a_damaged_file_gets_one_line(tmp_path, damage, message):
    model, _ = write_gguf(tmp_path)
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(SetupError, match=f"^Cannot read {model}: .*{message}.*$"):
        Checkpoint.find(str(model))


def test_repo_and_quant_download_one_file_which_then_serves_offline(
    repository,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    model, twin = write_gguf(tmp_path)
    for name in ("tiny-Q8_0", "tiny.BF16", "tiny-F16", "mmproj-F16", "a-Q4_0", "b-Q4_0"):
        shutil.copy(model, repository / f"{name}.gguf")
    shutil.copy(model, repository / "both-Q5_1.gguf")
    for name in ("parts-Q5_0", "both-Q5_1"):
        convert(twin, repository / f"{name}.gguf", Type.F16, split_max_tensors=8)
    assert Checkpoint.find(f"{NAME}:f16").path.name == "tiny-F16.gguf"
    assert [file.name for file in (tmp_path / "cache").rglob("*.gguf")] == ["tiny-F16.gguf"]
    with pytest.raises(SetupError, match=r"several GGUF files .* a-Q4_0.gguf, b-Q4_0.gguf"):
        Checkpoint.find(f"{NAME}:Q4_0")
    with pytest.raises(SetupError, match=r"no GGUF file for 'Q6_K'.*tiny-Q8_0.gguf"):
        Checkpoint.find(f"{NAME}:Q6_K")
    first = "parts-Q5_0-00001-of-00003.gguf"
    assert Checkpoint.find(f"{NAME}:{first}").path.name == first
    assert Checkpoint.find(f"{NAME}:Q5_1").path.name == "both-Q5_1.gguf"
    assert len(list((tmp_path / "cache").rglob("both-*"))) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_config(Checkpoint.find(f"{NAME}:F16")).hidden_size == 64
    with pytest.raises(SetupError, match=f"The cache of {NAME} has no GGUF file for 'Q8_0'"):
        Checkpoint.find(f"{NAME}:Q8_0")
