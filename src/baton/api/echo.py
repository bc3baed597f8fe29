"""The prompt's text and token offsets, for a completion with `echo`."""

from dataclasses import dataclass

from baton.api.params import Prompt
from baton.api.text import TextStream
from baton.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # where each token begins


def make_echo(sent: Prompt, ids: list[int], tokenizer: Tokenizer, *, skip_special: bool) -> Echo:
    if isinstance(sent, str):
        return Echo(sent, tokenizer.find_offsets(sent, ids))
    stream, pieces, offsets = TextStream([]), [], []
    is_first = True
    for id in ids:
        offsets.append(stream.length)
        if not (skip_special and id in tokenizer.special_ids):
            data = tokenizer.opening_bytes_of(id) if is_first else tokenizer.bytes_of(id)
            pieces.append(stream.push(data))
            is_first = False
    pieces.append(stream.push(b"", final=True))
    return Echo("".join(pieces), offsets)
