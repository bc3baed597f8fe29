"""Text to token ids, and token ids to bytes."""

import json
import re
import threading
from itertools import accumulate
from typing import Any

import xxhash
from llguidance import LLTokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.model.formats import kimi_tokenizer

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LONG_TEXT = 1 << 18  # characters
_PIECE = 1 << 16


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        try:
            self.pretrained = _load_pretrained(checkpoint)
            self._backend = self.pretrained.backend_tokenizer
        except Exception as error:  # The Rust library raises plain Exceptions.
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"Cannot load the tokenizer of {checkpoint.name}: {cause}") from error
        if not self.pretrained.chat_template:  # A multimodal model may give it to its processor.
            processor = checkpoint.read_json("chat_template.json")
            self.pretrained.chat_template = processor.get("chat_template")
        self._backend.no_truncation()
        self._backend.no_padding()
        spec = json.loads(self._backend.to_str())
        if len(spec["model"]["vocab"]) <= len(spec["added_tokens"]):
            raise SetupError(f"{checkpoint.name} has no tokenizer files.")
        self.vocab_size = vocab_size  # the model's, which may differ from the tokenizer's
        self._added = {token["id"]: token["content"] for token in spec["added_tokens"]}
        self._is_byte_level = '"ByteLevel"' in json.dumps(spec["decoder"])
        self._bytes: dict[int, bytes] = {}
        self.special_ids = frozenset(t["id"] for t in spec["added_tokens"] if t["special"])
        # llguidance does not match these tokens as text, so a grammar must name them by their ids.
        self.control_tokens: dict[str, int] = {
            text: id
            for id, text in self._added.items()
            if id in self.special_ids or (text.startswith("<") and text.endswith(">"))
        }
        self._specials_in: dict[tuple[str, ...], frozenset[int]] = {}
        eos_ids = {*_read_eos(checkpoint), self.pretrained.eos_token_id} - {None}
        self.eos_ids = frozenset(id for id in eos_ids if 0 <= id < vocab_size)
        vocabulary = sorted(self._backend.get_vocab().items())
        self._grammar_vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self.digest = xxhash.xxh3_64_hexdigest(json.dumps(vocabulary).encode())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        has_two_bos = ids[:2] == [self.pretrained.bos_token_id] * 2
        # The tokenizer's own BOS is dropped if the text has one. The mask marks what it added.
        return ids[1:] if has_two_bos and encoding.special_tokens_mask[0] else ids

    def find_offsets(self, text: str, ids: list[int]) -> list[int]:
        """Where each token begins in `text`, given the `ids` that `encode` made of it.

        The tokens' own lengths do not tell, because a tokenizer may add spaces and normalize text.
        """
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        written, starts, last_end = encoding.ids, [], 0
        for start, end in encoding.offsets:
            starts.append(min(start, last_end))  # Some tokenizers leave a token's spaces out.
            last_end = end
        num_added = len(ids) - len(written)
        num_before = next(n for n in range(num_added + 1) if ids[n : n + len(written)] == written)
        return [0] * num_before + starts + [len(text)] * (num_added - num_before)

    def is_far_beyond(self, text: str, num_tokens: int) -> bool:
        """Whether a long text has far more than `num_tokens` tokens, without tokenizing all of it.

        That could take seconds and gigabytes. Cutting the text into pieces adds only a few tokens.
        """
        if len(text) <= _LONG_TEXT:
            return False
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = accumulate(len(self.encode(piece, add_special_tokens=False)) for piece in pieces)
        return any(count > 2 * num_tokens for count in counts)

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])

    def ids_of(self, tokens: tuple[str, ...]) -> set[int]:
        """The ids of those strings that are a single token."""
        return {id for token in tokens if (id := self._backend.token_to_id(token)) is not None}

    def specials_in(self, texts: tuple[str, ...]) -> frozenset[int]:
        """The ids of the special tokens that these strings contain.

        Few inputs occur, so all are cached.
        """
        if texts not in self._specials_in:
            joined = "\0".join(texts)
            self._specials_in[texts] = frozenset(
                i for i in self.special_ids if self._added[i] in joined
            )
        return self._specials_in[texts]

    def grammar_vocabulary(self) -> LLTokenizer:
        """Built on first use, since it takes most of a second and only decode workers need it."""
        with self._lock:
            if self._grammar_vocabulary is None:
                self._grammar_vocabulary = LLTokenizer(*self.describe_for_grammars())
            return self._grammar_vocabulary

    def describe_for_grammars(self) -> tuple[str, int, list[int] | None]:
        size = max(self.vocab_size, self._backend.get_vocab_size())
        return self._backend.to_str(), size, sorted(self.eos_ids) or None

    def spell(self, id: int) -> str:
        """A token's text.

        Partial characters are escaped as by OpenAI, so no two tokens look alike.
        """
        data = self.bytes_of(id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def bytes_of(self, id: int) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        if id not in self._bytes:
            self._bytes[id] = self._find_bytes(id)
        return self._bytes[id]

    def opening_bytes_of(self, id: int) -> bytes:
        """A token's bytes at the start of a text, where SentencePiece's decoder drops its space."""
        data = self.bytes_of(id)
        if not data.startswith(b" "):
            return data
        text = self.decode([id])  # Only its spaces are used: the rest may be half a character.
        return b" " * (len(text) - len(text.lstrip(" "))) + data.lstrip(b" ")

    def _find_bytes(self, id: int) -> bytes:
        symbols: str | None = self._backend.id_to_token(id)
        if symbols is None:
            return b""  # Many models have more logits than tokens.
        if id in self._added and (self._is_byte_level or id in self.special_ids):
            return str(self._added[id]).encode()
        if self._is_byte_level and all(symbol in _BYTE_OF_SYMBOL for symbol in symbols):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in symbols)
        if match := _BYTE_TOKEN.fullmatch(symbols):
            return bytes.fromhex(match[1])
        # At the start of a text, a decoder would drop the token's leading space.
        decoder = self._backend.decoder
        return str(decoder.decode(["a", symbols])[1:] if decoder else f" {symbols}").encode()


def _load_pretrained(checkpoint: Checkpoint) -> Any:
    """Baton needs a tokenizer of the `tokenizers` library, and mistral-common's is not one."""
    if checkpoint.gguf:
        from baton.model.formats.gguf.tokenizer import build_tokenizer

        return build_tokenizer(checkpoint.gguf)
    named = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class")
    if named == "TikTokenTokenizer" and not checkpoint.has("tokenizer.json"):
        return kimi_tokenizer.build_tokenizer(checkpoint)
    if checkpoint.has("tokenizer.json") or not checkpoint.has("tekken.json"):
        return AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False, mistral_format=False
        )
    # AutoTokenizer converts tekken.json too, but without its BOS and EOS. This import is slow.
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    template = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    tokenizer: Any = convert_tekken_tokenizer(str(checkpoint.folder / "tekken.json"), template)
    tokenizer.add_bos_token = True
    return tokenizer


def _read_eos(checkpoint: Checkpoint) -> list[Any]:
    config = checkpoint.read_json("config.json")
    sources = (
        checkpoint.read_json("generation_config.json"),
        config,
        config.get("text_config") or {},
    )
    eos = next((ids for source in sources if (ids := source.get("eos_token_id")) is not None), None)
    return eos if isinstance(eos, list) else [eos]
