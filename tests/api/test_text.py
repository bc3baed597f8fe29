"""Incremental text and stop strings, whatever the tokens' boundaries."""

from itertools import pairwise

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from baton.api.text import TextStream
from baton.model.checkpoint import Checkpoint
from baton.model.tokenizer import Tokenizer
from tests.tiny import REAL_MODEL

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def run(pieces, stops):
    stream = TextStream(stops)
    return [*map(stream.push, pieces), stream.push(b"", final=True)], stream.matched_stop


def cut(data, points):
    points = sorted({0, len(data), *(point % (len(data) + 1) for point in points)})
    return [data[a:b] for a, b in pairwise(points)]


@seeded
@given(st.one_of(st.binary(), st.text().map(str.encode)), st.lists(st.integers(0, 99)))
def test_pieces_give_the_text_of_the_whole(data, points):
    assert "".join(run(cut(data, points), [])[0]) == data.decode(errors="replace")


@seeded
@given(
    st.text("abé", max_size=30),
    st.lists(st.text("abé", min_size=1, max_size=5), min_size=1, max_size=3),
    st.lists(st.integers(0, 99)),
)
def test_no_part_of_a_stop_string_is_ever_sent(text, stops, points):
    pieces, matched = run(cut(text.encode(), points), stops)
    sent = "".join(pieces)
    assert text.startswith(sent)
    assert not any(stop in sent for stop in stops)
    assert (matched in stops) == any(stop in text for stop in stops)
    assert text[len(sent) :].startswith(matched) if matched else sent == text


def test_text_is_held_back_only_while_it_may_become_a_stop_string():
    pieces = [b"a<", b"e", b"x <", b"end> b"]
    assert run(pieces, ["<end>"]) == (["a", "", "<ex ", "", ""], "<end>")


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(Checkpoint.find(REAL_MODEL), 49152)


@pytest.fixture(scope="module")
def sentencepiece_like(tmp_path_factory):
    symbols = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {symbol: id for id, symbol in enumerate(symbols)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", add_bos_token=True
    ).save_pretrained(folder)
    return Tokenizer(Checkpoint(str(folder), folder, from_hub=False), len(symbols))


@seeded
@given(st.text("ab \n.é日本🏃"))
def test_the_bytes_of_tokens_spell_their_text(byte_level, sentencepiece_like, text):
    for tokenizer in (byte_level, sentencepiece_like):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.bytes_of, ids)) == text.encode()


def test_an_id_beyond_the_tokenizer_has_no_bytes(byte_level):
    assert byte_level.bytes_of(10**6) == b""
