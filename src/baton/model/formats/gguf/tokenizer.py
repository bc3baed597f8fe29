"""Builds the tokenizer that a GGUF file describes, with its chat template.

transformers has a builder too, but it adds tokens that the model lacks, and splits the text of
SmolLM and Granite in the wrong places. Its regular expressions and its merges are used here.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from baton.errors import SetupError, Unsupported
from baton.model.formats.gguf.file import GgufFile

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it

# Values of tokenizer.ggml.pre.
_LIKE_GPT2 = ("gpt-2", "mpt", "olmo", "granite-docling")
_SINGLE_DIGITS = ("smollm", "refact", "starcoder", "command-r")  # and otherwise like GPT-2
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral", "lfm2")
_COMPOSING = ("qwen2", "deepseek-r1-qwen", "qwen35")  # They normalize text to NFC.

# A file names at most three tokens that end a reply, so llama.cpp knows others by their text.
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}
_ENDINGS |= {"<|end|>", "<end_of_turn>", "<eos>", "<turn|>", "<|return|>", "<|call|>"}
_ENDINGS |= {"<|tool_response>"}


def build_tokenizer(file: GgufFile) -> Any:
    tokens, kinds = _read_tokens(file)
    model, pre = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.pre", str, "")
    if model == "gpt2":
        backend = _byte_level(file, tokens, pre)
    elif model in ("llama", "gemma4"):
        backend = _sentencepiece(file, tokens, kinds)
    else:
        raise Unsupported(f"tokenizer.ggml.model {model!r:.80}")
    whole = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in whole
        ]
    )
    bos, eos = (_find_id(file, name, len(tokens)) for name in ("bos", "eos"))
    adds_bos = file.get(
        "tokenizer.ggml.add_bos_token", bool, model != "gpt2" or pre in _LIKE_LLAMA3
    )
    adds_bos |= model == "gemma4"  # Early files say false, but the model needs it.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=None if bos is None else tokens[bos],
        eos_token=None if eos is None else tokens[eos],
        add_bos_token=adds_bos and bos is not None,
        add_eos_token=file.get("tokenizer.ggml.add_eos_token", bool, False) and eos is not None,
        chat_template=_read_templates(file),
    )


def find_eos_ids(file: GgufFile) -> list[int]:
    tokens, kinds = _read_tokens(file)
    ids = [_find_id(file, name, len(tokens)) for name in ("eos", "eot", "eom")]
    # In gpt-oss's format, <|end|> ends only one message of a reply.
    endings = _ENDINGS - {"<|end|>"} if "<|return|>" in tokens else _ENDINGS
    ids += [
        i for i, token in enumerate(tokens) if token in endings and kinds[i] != TokenType.NORMAL
    ]
    return sorted({id for id in ids if id is not None})


def find_plain_tokens(file: GgufFile) -> dict[str, int]:
    """The ids of the tokens that ordinary text is made of."""
    pairs = enumerate(zip(*_read_tokens(file), strict=True))
    return {token: id for id, (token, kind) in pairs if kind == TokenType.NORMAL}


def _byte_level(file: GgufFile, tokens: list[str], pre: str) -> Tokenizer:
    merges = _read_merges(file)
    backend = Tokenizer(models.BPE(_number(tokens), merges, ignore_merges=pre in _LIKE_LLAMA3))
    pattern = GGUF_PRE_TOKENIZER_SPLITS.get("tekken" if pre == "pixtral" else pre)
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)]
    if pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    elif pre in _SINGLE_DIGITS:
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif pre in ("", "default"):
        raise SetupError("Its tokenizer.ggml.pre does not say how to split text. Convert it again.")
    elif pre not in _LIKE_GPT2:
        raise Unsupported(f"tokenizer.ggml.pre {pre!r:.80}")
    if pre in _COMPOSING:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def _sentencepiece(file: GgufFile, tokens: list[str], kinds: list[int]) -> Tokenizer:
    scores = dict(zip(tokens, _read_list(file, "scores", float, len(tokens)), strict=True))
    merges = _read_merges(file) or generate_merges(find_plain_tokens(file), scores)
    unknown = tokens[kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
    backend = Tokenizer(
        models.BPE(_number(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    before: list[Any] = [normalizers.Replace(" ", _SPACE)]
    after: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        before.insert(0, normalizers.Prepend(_SPACE))
        after.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(before), decoders.Sequence(after)
    return backend


def _read_merges(file: GgufFile) -> list[Any]:
    return [tuple(merge.split(" ", 1)) for merge in _read_list(file, "merges", str)]


def _read_templates(file: GgufFile) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    default: str | None = file.get(key, str, None)
    named = {k.removeprefix(f"{key}."): file.get(k, str) for k in file.metadata if f"{key}." in k}
    return named | ({"default": default} if default else {}) if named else default


def _read_tokens(file: GgufFile) -> tuple[list[str], list[int]]:
    tokens = _read_list(file, "tokens", str)
    return tokens, _read_list(file, "token_type", int, len(tokens))


def _read_list(file: GgufFile, name: str, kind: type, length: int | None = None) -> list[Any]:
    values: list[Any] = file.get(f"tokenizer.ggml.{name}", list, [] if name == "merges" else ...)
    if (values and not isinstance(values[0], kind)) or length not in (None, len(values)):
        raise SetupError(f"Its tokenizer.ggml.{name} is not one {kind.__name__} for each token.")
    return values


def _find_id(file: GgufFile, name: str, num_tokens: int) -> int | None:
    id: int | None = file.get(f"tokenizer.ggml.{name}_token_id", int, None)
    if id is not None and not 0 <= id < num_tokens:
        raise SetupError(f"Its tokenizer.ggml.{name}_token_id, {id}, is no token.")
    return id


def _number(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}
