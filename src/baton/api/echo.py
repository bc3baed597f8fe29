"""A prompt as a reply repeats it."""

from dataclasses import dataclass

from baton.api.schemas import Prompt
from baton.api.text import TextStream
from baton.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # where each token begins


def make_echo(sent: Prompt, ids: list[int], tokenizer: Tokenizer, *, skip_special: bool) -> Echo:
    stream, pieces, offsets = TextStream([]), [], []
    for id in ids:
        data = tokenizer.bytes_of(id)
        if id in tokenizer.special_ids and isinstance(sent, str):
            # Only those that the client wrote out are part of its text.
            data = data if sent.startswith(data.decode(), stream.length) else b""
        elif id in tokenizer.special_ids and skip_special:
            data = b""
        offsets.append(stream.length)
        pieces.append(stream.push(data))
    pieces.append(stream.push(b"", final=True))
    return Echo(sent if isinstance(sent, str) else "".join(pieces), offsets)
