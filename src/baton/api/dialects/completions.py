"""OpenAI's /v1/completions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from baton.api import json_pieces
from baton.api.body import parse_request
from baton.api.dialects.interface import Caller, Json
from baton.api.dialects.openai import OpenAIBody, OpenAIDialect, finite, in_pieces, per_token
from baton.api.output import Delta, Text
from baton.api.params import MAX_GENERATIONS, NumLogprobs, NumTokens
from baton.api.prepared import PreparedRequest
from baton.api.served import Logprobs, ServedModel
from baton.core.protocol.step import Token


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} <= {int})


def _read_prompts(prompt: Any) -> Any:
    if _is_prompt(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
        return prompt
    raise ValueError("should be a string, a list of token ids, or a list of either")


class CompletionBody(OpenAIBody):
    prompt: Annotated[list[Any], Field(max_length=MAX_GENERATIONS), BeforeValidator(_read_prompts)]
    max_tokens: NumTokens | None = 16  # OpenAI's default
    logprobs: NumLogprobs | None = None
    echo: bool = False


@dataclass
class Completions(OpenAIDialect[CompletionBody]):
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    # The encoded logprobs of echoed prompts, by prompt, array name and piece.
    _echoed: dict[tuple[int, str, int], bytes] = field(default_factory=dict)

    @staticmethod
    def parse(
        raw: bytes, model: ServedModel, caller: Caller
    ) -> tuple[CompletionBody, PreparedRequest]:
        body = parse_request(raw, CompletionBody)
        return body, model.prepare_prompts(
            body.prompt,
            caller.fit(body.params),
            caller.label("cmpl-"),
            Logprobs(body.logprobs, body.prompt_logprobs),
            echo=body.echo,
        )

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.text_of(Text), **self._prompt_fields(delta)}

    def _logprobs(self, delta: Delta) -> Json:
        builders: dict[str, Callable[[Token], Any]] = {
            "tokens": lambda token: self._spell(token.id),
            "token_logprobs": lambda token: finite(token.logprob),
            "top_logprobs": self._alternatives,
        }
        return {
            name: self._with_echo(delta, name, build)
            if delta.echoed
            else per_token(delta.tokens, build)
            for name, build in builders.items()
        } | {"text_offset": delta.offsets}

    def _with_echo(
        self, delta: Delta, name: str, build: Callable[[Token], Any]
    ) -> json_pieces.LazyArray:
        """All choices of a prompt echo the same logprobs, so those are encoded only once."""
        for number, piece in enumerate(in_pieces(delta.echoed)):
            key = (delta.index // self.prepared.n, name, number)
            if key not in self._echoed:
                self._echoed[key] = json_pieces.encode_elements(list(map(build, piece)))
            yield self._echoed[key]
        for piece in in_pieces(delta.tokens):
            yield list(map(build, piece))

    def _alternatives(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None  # A prompt's first token has no logprob, because nothing precedes it.
        ranked = (*self._top(token), (token.id, token.logprob))
        return {self._spell(id): finite(logprob) for id, logprob in ranked}
