"""Builds Kimi's tokenizer from its tiktoken.model. Baton never runs the checkpoint's code."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from baton.model.checkpoint import Checkpoint

FILE = "tiktoken.model"

# Text is split as for GPT-4o, except that each run of Han characters is a piece of its own.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = _WORD % f"{_UPPER}*{_LOWER}+", _WORD % f"{_UPPER}+{_LOWER}*"
_OTHERS = r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"
PATTERN = "|".join([r"\p{Han}+", *_WORDS, *_OTHERS])


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader caches by the file's name, and never refreshes the cache."""
        pairs = map(bytes.split, Path(tiktoken_url).read_bytes().strip().splitlines())
        return {b64decode(token): int(rank) for token, rank in pairs}


def build_tokenizer(checkpoint: Checkpoint) -> Any:
    options = checkpoint.read_json("tokenizer_config.json")
    backend = _Converter(str(checkpoint.folder / FILE), PATTERN).converted()  # type: ignore[no-untyped-call]
    named = {int(id): token for id, token in options.get("added_tokens_decoder", {}).items()}
    for id in range(backend.get_vocab_size(), max(named, default=0) + 1):
        token = named.get(id, {"content": f"<|reserved_token_{id}|>"})
        is_special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=is_special)])
    template = checkpoint.folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=options.get("bos_token"),
        eos_token=options.get("eos_token"),
        chat_template=template.read_text("utf-8")
        if template.exists()
        else options.get("chat_template"),
    )
