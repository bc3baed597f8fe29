"""Each format of tokenizer gives the tokens that transformers gives."""

import base64
import json

import pytest
import tiktoken
import transformers
from llguidance import LLMatcher

from baton.model.checkpoint import Checkpoint
from baton.model.formats import kimi_tokenizer
from baton.model.tokenizer import Tokenizer
from tests.tiny import CHAT_TEMPLATE, write_checkpoint, write_sentencepiece_checkpoint
from tests.vocabulary import VOCAB_SIZE

TEXT = "the baton is  passed on, é 日本"
TEKKEN_SPECIALS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[PREFIX]", "[SUFFIX]"),
]


def load(folder, vocab_size=VOCAB_SIZE):
    return Tokenizer(Checkpoint.find(str(folder)), vocab_size)


def write_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"on", b" on"]
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    specials = [
        {"rank": rank, "token_str": token, "is_control": True}
        for rank, token in enumerate(TEKKEN_SPECIALS)
    ]
    config = {
        "pattern": r" ?\S+|\s+",
        "num_vocab_tokens": len(vocab),
        "default_vocab_size": len(vocab) + len(specials),
        "default_num_special_tokens": len(specials),
        "version": "v3",
    }
    content = {"config": config, "vocab": vocab, "special_tokens": specials}
    (folder / "tekken.json").write_text(json.dumps(content))
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    assert type(oracle).__name__ == "MistralCommonBackend", "`make setup` adds mistral-common."
    return oracle


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(tmp_path, family):
    file = write_checkpoint(tmp_path, family) / "tokenizer_config.json"
    options = json.loads(file.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    file.write_text(json.dumps(options))
    tokenizer = load(tmp_path)
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert b"".join(map(tokenizer.bytes_of, ids)).decode() == TEXT


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_sentencepiece_model_alone_is_enough(tmp_path, family):
    write_sentencepiece_checkpoint(tmp_path, family)
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = load(tmp_path, len(oracle))
    ids = tokenizer.encode(TEXT, add_special_tokens=True)
    assert ids == oracle.encode(TEXT)
    assert b"".join(map(tokenizer.bytes_of, ids)).decode() == f"<s> {TEXT}"
    matcher = LLMatcher(tokenizer.grammar_vocabulary(), LLMatcher.grammar_from_regex(f" {TEXT}"))
    assert matcher.consume_tokens(ids[1:]) and matcher.is_accepting()


def test_tekken_beside_tokenizer_json_changes_nothing(tmp_path):
    before = load(write_checkpoint(tmp_path, "mistral"))
    write_tekken(tmp_path)
    after = load(tmp_path)
    assert after.digest == before.digest
    assert after.pretrained.chat_template == CHAT_TEMPLATE


def test_tekken_alone_gives_the_tokens_of_mistral_common(tmp_path):
    transformers.MistralConfig().save_pretrained(tmp_path)
    oracle = write_tekken(tmp_path)
    tokenizer = load(tmp_path, len(oracle))
    assert tokenizer.encode(TEXT, add_special_tokens=True) == oracle.encode(TEXT)
    assert tokenizer.eos_ids == {oracle.eos_token_id}
    messages = [{"role": "user", "content": TEXT}]
    chat = tokenizer.pretrained.apply_chat_template(messages, tokenize=False)
    expected = oracle.apply_chat_template(messages, return_dict=False)
    assert tokenizer.encode(chat, add_special_tokens=False) == expected


def test_a_chat_template_that_only_the_processor_has_is_used(tmp_path):
    write_checkpoint(tmp_path, "mistral3")
    (tmp_path / "chat_template.jinja").unlink()
    assert load(tmp_path).pretrained.chat_template is None
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load(tmp_path).pretrained.chat_template == CHAT_TEMPLATE


def test_kimi_is_tokenized_from_its_tiktoken_file_as_tiktoken_does(tmp_path):
    pieces = [bytes([byte]) for byte in range(256)] + [b"ab", b"abC", "世".encode()[:2]]
    pieces += ["世".encode(), "a世".encode(), b"12", b"123", b"1234", b" ab"]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    named = {len(ranks): "[BOS]", len(ranks) + 1: "[EOS]", len(ranks) + 4: "<|im_end|>"}
    write_checkpoint(tmp_path, "deepseek_v3", vocab_size=272)
    (tmp_path / "tokenizer.json").unlink()
    lines = (base64.b64encode(piece) + b" %d\n" % rank for piece, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    options = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    options["added_tokens_decoder"] = {id: {"content": text} for id, text in named.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    specials = {text: id for id, text in named.items()}
    oracle = tiktoken.Encoding(
        "kimi", pat_str=kimi_tokenizer.PATTERN, mergeable_ranks=ranks, special_tokens=specials
    )
    ours, text = Tokenizer(Checkpoint.find(str(tmp_path)), 272), "abCd a世界 ab's 12345<|im_end|>\n"
    ids = ours.encode(text, add_special_tokens=True)
    assert ids == oracle.encode(text, allowed_special="all")
    assert not {ranks[b"abC"], ranks["a世".encode()], ranks[b"1234"]} & {*ids}
    assert b"".join(map(ours.bytes_of, ids)).decode() == text
    assert ours.pretrained.chat_template == CHAT_TEMPLATE and specials["[EOS]"] in ours.eos_ids
