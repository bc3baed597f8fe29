"""A request that is valid and tokenized."""

from dataclasses import dataclass

from baton.api.assistant import ParserConfig
from baton.api.echo import Echo
from baton.api.schemas import ChatBody, CompletionBody
from baton.core.protocol.messages import Generation


@dataclass(frozen=True)
class PreparedRequest:
    id: str
    created: int
    model: str
    body: ChatBody | CompletionBody
    generations: list[Generation]  # one for each choice, prompt by prompt
    parser_config: ParserConfig | None = None  # for chats
    echoes: tuple[Echo, ...] = ()  # one for each prompt, where they are to be repeated
    constraint: tuple[str, str] | None = None  # the field that gives a grammar, and the grammar
    num_cached: int | None = None  # where a router's prefill leg has counted them
