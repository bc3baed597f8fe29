"""Text to token ids, and token ids to bytes."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from baton.api.errors import ApiError
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, template_file: str | None = None) -> None:
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(
                checkpoint.folder, trust_remote_code=False
            )
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # The Rust library raises plain Exceptions.
            cause = str(error).strip().partition("\n")[0]
            raise SetupError(f"Cannot load the tokenizer of {checkpoint.name}: {cause}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        spec = json.loads(self._backend.to_str())
        if len(spec["model"]["vocab"]) <= len(spec["added_tokens"]):
            raise SetupError(f"{checkpoint.name} has no tokenizer files.")
        if template_file:
            self._tokenizer.chat_template = _read_template(template_file)
        self._added = {token["id"]: token["content"] for token in spec["added_tokens"]}
        self._is_byte_level = '"ByteLevel"' in json.dumps(spec["decoder"])
        self._bytes: dict[int, bytes] = {}
        self.special_ids = frozenset(t["id"] for t in spec["added_tokens"] if t["special"])
        self.eos_id: int | None = self._tokenizer.eos_token_id
        vocabulary = sorted(self._backend.get_vocab().items())
        self.digest = xxhash.xxh3_64_hexdigest(json.dumps(vocabulary).encode())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        has_two_bos = add_special_tokens and ids[:2] == [self._tokenizer.bos_token_id] * 2
        return ids[1:] if has_two_bos else ids

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError(
                400,
                "This model has no chat template. Use /v1/completions, or start Baton with "
                "--chat-template FILE.",
                param="messages",
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"The chat template refused the messages: {error}"
            raise ApiError(400, problem, param="messages") from error
        return text

    def bytes_of(self, id: int) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        if id not in self._bytes:
            self._bytes[id] = self._find_bytes(id)
        return self._bytes[id]

    def _find_bytes(self, id: int) -> bytes:
        symbols: str | None = self._backend.id_to_token(id)
        if symbols is None:
            return b""  # Many models have more logits than tokens.
        if id in self._added:
            return str(self._added[id]).encode()
        if self._is_byte_level and all(symbol in _BYTE_OF_SYMBOL for symbol in symbols):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in symbols)
        if match := _BYTE_TOKEN.fullmatch(symbols):
            return bytes.fromhex(match[1])
        # At the start of a text, a decoder would drop the token's leading space.
        decoder = self._backend.decoder
        return str(decoder.decode(["a", symbols])[1:] if decoder else f" {symbols}").encode()


def _read_template(file: str) -> str:
    try:
        template = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read --chat-template {file}: {error}.") from error
    if not template.strip():
        raise SetupError(f"--chat-template {file} is empty.")
    return template
