"""What OpenAI's completions and chat completions share: fields, envelope, usage and errors."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field, model_validator

from baton.api import json_pieces
from baton.api.body import Body, FieldError
from baton.api.dialects.interface import Dialect, Json
from baton.api.errors import ApiError
from baton.api.event_ids import END_OF_EVENT
from baton.api.output import Delta
from baton.api.params import WHOLE, GenerationParams, NumLogprobs, NumTokens
from baton.core.protocol.step import Token

_TOKENS_PER_PIECE = 32  # With 20 alternatives a token, a piece takes about 1 ms to encode.
_MIN_LOGPROB = -9999.0  # JSON has no infinity.

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "invalid_request_error",
    429: "rate_limit_error",
    499: "aborted_error",
    503: "service_unavailable_error",
    504: "timeout_error",
}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(GenerationParams):
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: NumTokens | None = None
    n_predict: Annotated[int, Field(ge=-2, lt=2**63), WHOLE] | None = None  # < 0 is no limit.
    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="after")
    def _refuse_streamed_prompt_logprobs(self) -> "OpenAIBody":
        if self.stream and self.prompt_logprobs is not None:
            raise FieldError("prompt_logprobs", "a stream cannot have them")
        return self

    @property
    def params(self) -> GenerationParams:
        for limit in (self.max_completion_tokens, self.n_predict):
            if limit is not None and (limit >= 0 or "max_tokens" not in self.model_fields_set):
                return self.model_copy(update={"max_tokens": limit if limit >= 0 else None})
        return self


_BodyT = TypeVar("_BodyT", bound=OpenAIBody)


@dataclass
class OpenAIDialect(Dialect[_BodyT]):
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    _begun: set[int] = field(default_factory=set)  # the choices whose prompts have been sent

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """The fields of a choice that hold what the model wrote."""

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...

    @staticmethod
    def encode_error(error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(
            error.status, _ERROR_TYPES[400] if error.status < 500 else "server_error"
        )
        return {
            "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        }

    def encode_whole(self, choices: list[Delta]) -> Json:
        lazy_choices = ([self._choice(delta)] for delta in choices)
        return self._envelope(self.WHOLE_OBJECT, lazy_choices, has_usage=True)

    def encode_events(self, delta: Delta) -> Iterator[bytes]:
        return self._chunk([self._choice(delta)])

    def encode_end(self, error: ApiError | None) -> Iterator[bytes]:
        if error:
            yield from _server_sent(self.encode_error(error))
        elif self.body.stream_options.include_usage:
            yield from _server_sent(self._envelope(self.CHUNK_OBJECT, [], has_usage=True))
        yield b"data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **fields: object) -> Iterator[bytes]:
        has_usage = self.body.stream_options.continuous_usage_stats
        return _server_sent(
            self._envelope(self.CHUNK_OBJECT, choices, has_usage=has_usage) | fields
        )

    def _envelope(
        self, kind: str, choices: list[Json] | json_pieces.LazyArray, *, has_usage: bool
    ) -> Json:
        envelope: Json = {
            "id": self.prepared.id,
            "object": kind,
            "created": self.prepared.created,
            "model": self.prepared.model,
            "system_fingerprint": self.version(),
            "choices": choices,
        }
        if has_usage:
            usage = self.usage()
            envelope["usage"] = {
                "prompt_tokens": usage.num_prompt_tokens,
                "completion_tokens": usage.num_output_tokens,
                "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
            }
        return envelope

    def _choice(self, delta: Delta) -> Json:
        has_logprobs = self.prepared.num_logprobs is not None
        choice = {
            "index": delta.index,
            **self._content(delta),
            "logprobs": self._logprobs(delta) if has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _prompt_fields(self, delta: Delta) -> Json:
        """The prompt's ids and logprobs, if requested.

        A stream sends them in a choice's first chunk.
        """
        fields: Json = {}
        if self.body.return_token_ids and delta.index not in self._begun:
            self._begun.add(delta.index)
            fields["prompt_token_ids"] = self.prepared.generations[delta.index].prompt
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = per_token(delta.scored, self._ranked)
        return fields

    def _ranked(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None  # A prompt's first token has no logprob, because nothing precedes it.
        top = enumerate(token.top_logprobs[: self.body.prompt_logprobs], 1)
        return {
            str(id): {"logprob": finite(logprob), "rank": rank, "decoded_token": self._spell(id)}
            for rank, (id, logprob) in ((token.rank, (token.id, token.logprob)), *top)
        }

    def _top(self, token: Token) -> tuple[tuple[int, float], ...]:
        return token.top_logprobs[: self.prepared.num_logprobs]

    def _spell(self, id: int) -> str:
        as_id = self.body.return_tokens_as_token_ids
        return f"token_id:{id}" if as_id else self.tokenizer.spell(id)


def per_token(
    tokens: list[Token], build: Callable[[Token], Any]
) -> list[Any] | json_pieces.LazyArray:
    """An array with an element for each token. A long one is built while it is being sent."""
    if len(tokens) <= _TOKENS_PER_PIECE:
        return list(map(build, tokens))
    return (list(map(build, piece)) for piece in in_pieces(tokens))


def in_pieces(tokens: list[Token]) -> Iterator[list[Token]]:
    return (tokens[i : i + _TOKENS_PER_PIECE] for i in range(0, len(tokens), _TOKENS_PER_PIECE))


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _MIN_LOGPROB)


def _server_sent(payload: Json) -> Iterator[bytes]:
    yield b"data: "
    yield from json_pieces.encode(payload)
    yield END_OF_EVENT
