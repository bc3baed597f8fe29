"""SentencePiece puts a space before a text's first word, and its decoder takes it away again."""

import pytest
import transformers
from tokenizers import normalizers, processors

from baton.api.choice import Choice
from baton.api.output import Text
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token
from tests.api.conftest import Model
from tests.tiny import build_tokenizer, write_checkpoint, write_sentencepiece_checkpoint

USER = {"role": "user", "content": "the baton"}


@pytest.fixture(scope="module", params=["llama", "mistral"])
def folder(request, tmp_path_factory):
    """transformers builds these two families' tokenizers in different ways."""
    return write_sentencepiece_checkpoint(tmp_path_factory.mktemp("pieces"), request.param)


@pytest.fixture(scope="module")
def pieces(folder):
    return Model(folder)


@pytest.fixture(scope="module")
def oracle(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def reply(model, ids, **body):
    """The text of a reply whose tokens come one at a time."""
    choice = Choice(0, model.prepare(**body), model.served.tokenizer)
    deltas = [choice.push((Token(id),), None, None) for id in ids]
    deltas.append(choice.push((), Outcome(Reason.LENGTH), None))
    return "".join(delta.text_of(Text) for delta in deltas)


def split_echo(model, prompt, **body):
    """The echoed text, cut at its offsets."""
    (echo,) = model.prepare(prompt=prompt, echo=True, **body).echoes
    ends = [*echo.offsets[1:], None]
    return [echo.text[start:end] for start, end in zip(echo.offsets, ends, strict=True)]


@pytest.mark.parametrize(
    "tokens",
    [["▁the", "▁baton"], ["▁", "▁the"], ["<s>", "▁the"], ["<0x20>", "▁the"], ["t", "▁the"]],
)
def test_a_chat_reply_is_what_transformers_decodes(pieces, oracle, tokens):
    ids = oracle.convert_tokens_to_ids(tokens)
    assert reply(pieces, ids, messages=[USER]) == oracle.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "pass"},
        {
            "messages": [USER, {"role": "assistant", "content": "pass"}],
            "continue_final_message": True,
        },
        {"messages": [USER], "structured_outputs": {"choice": [" the baton"]}},
    ],
    ids=["completion", "continued message", "grammar"],
)
def test_a_space_that_belongs_to_the_text_is_kept(pieces, oracle, body):
    assert reply(pieces, oracle.convert_tokens_to_ids(["▁the", "▁baton"]), **body) == " the baton"


def test_a_byte_level_reply_keeps_its_first_space(model):
    ids = model.served.tokenizer.encode(" é", add_special_tokens=False)
    assert reply(model, ids, messages=[USER]) == " é"


def test_an_echos_offsets_are_where_its_tokens_begin(pieces, oracle):
    assert split_echo(pieces, "the baton") == ["", "the", " baton"]
    assert split_echo(pieces, "<s>the baton") == ["<s>", "the", " baton"]
    assert split_echo(pieces, "the</s>the baton") == ["", "the", "</s>", "the", " baton"]
    assert split_echo(pieces, "the é baton") == ["", "the", " ", "", "é", " baton"]
    assert split_echo(pieces, "the baton", add_special_tokens=False) == ["the", " baton"]
    assert split_echo(pieces, oracle.encode("the baton")) == ["", "the", " baton"]


def test_an_echos_offsets_follow_the_text_as_it_was_sent(tmp_path):
    write_checkpoint(tmp_path)
    tokenizer = build_tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.NFC()  # as Qwen's, which makes one character of e and accent
    ends = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), ends])
    tokenizer.save_pretrained(tmp_path)
    *_, space, a, b, eos = split_echo(Model(tmp_path), "e\u0301x ab")
    assert (space, a, b, eos) == (" ", "a", "b", "")


def test_a_bos_that_the_client_wrote_twice_is_kept_and_echoed(tmp_path):
    write_checkpoint(tmp_path)
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()  # It adds no BOS.
    tokenizer.save_pretrained(tmp_path)
    assert split_echo(Model(tmp_path), "<s><s>a") == ["<s>", "<s>", "a"]
