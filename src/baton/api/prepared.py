"""A request that has been validated and tokenized. It is the same for every dialect."""

from dataclasses import dataclass

from baton.api.echo import Echo
from baton.api.grammars import Constraint
from baton.api.markup.config import ParserConfig
from baton.api.params import RouterHints
from baton.core.protocol.messages import Generation


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    id: str
    created: int
    model: str
    generations: list[Generation]  # one for each choice, grouped by prompt
    n: int  # choices for each prompt
    stream: bool
    stop_strings: list[str]
    keeps_stop: bool  # whether the stop string or stop token stays in the text
    skips_special_tokens: bool
    constraint: Constraint | None
    router_hints: RouterHints
    num_logprobs: int | None  # alternatives for each token of the output, if it has logprobs
    num_prompt_logprobs: int | None  # the same for `prompt_logprobs`
    streams_arguments: bool  # False holds each call of a chat completion back until it is whole
    parser_config: ParserConfig | None = None  # None leaves all output as plain text
    strips_first_space: bool = False  # SentencePiece puts a space before a text's first word.
    echoes: tuple[Echo, ...] = ()  # one for each prompt, if the reply repeats the prompts
    max_cached_tokens: int | None = None  # the cache hits of an external router's prefill leg
