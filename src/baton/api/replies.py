"""The JSON of replies and of their chunks, for `json_pieces.encode`."""

from collections.abc import Callable, Iterator
from typing import Any

from baton.api import json_pieces
from baton.api.assistant import ToolCall
from baton.api.choice import Choice, Delta
from baton.api.prepared import PreparedRequest
from baton.api.schemas import ChatBody
from baton.core.protocol.step import Token
from baton.model.tokenizer import Tokenizer

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity.
_TOKENS_PER_PIECE = 32  # With 20 alternatives each, they take about a millisecond to build.


class Reply:
    def __init__(self, prepared: PreparedRequest, tokenizer: Tokenizer) -> None:
        self.choices = [
            Choice(index, prepared, tokenizer) for index in range(len(prepared.generations))
        ]
        self._prepared = prepared
        self._body = prepared.body
        self._tokenizer = tokenizer
        self._is_chat = isinstance(prepared.body, ChatBody)
        self._echoed: dict[tuple[int, str, int], bytes] = {}  # by prompt, field and first token

    @property
    def firsts(self) -> list[Choice]:
        """The first choice of each prompt. The others find the prompt cached, thanks to it."""
        return [choice for choice in self.choices if choice.generation.sampling.choice == 0]

    def whole(self, deltas: list[Delta]) -> Json:
        choices = ([self._choice(delta, streamed=False)] for delta in deltas)
        return self._envelope("chat.completion", choices) | {"usage": self.usage()}

    def opening_chunks(self) -> list[Json]:
        if not self._is_chat:
            return []
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([{"index": choice.index, **opening}]) for choice in self.choices]

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(delta, streamed=True)])

    def closing_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._chunk([]) | {"usage": self.usage()}]

    def usage(self) -> Json:
        firsts = self.firsts
        num_prompt = sum(len(choice.generation.prompt) for choice in firsts)
        num_completion = sum(choice.num_tokens for choice in self.choices)
        num_cached = sum(choice.num_cached for choice in firsts)
        if self._prepared.num_cached is not None:  # What the prefill leg computed is no cache hit.
            num_cached = min(num_cached, self._prepared.num_cached)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._envelope("chat.completion.chunk", choices)
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self.usage()
        return chunk

    def _envelope(self, chat_object: str, choices: list[Json] | json_pieces.LazyArray) -> Json:
        return {
            "id": self._prepared.id,
            "object": chat_object if self._is_chat else "text_completion",
            "created": self._prepared.created,
            "model": self._prepared.model,
            "choices": choices,
        }

    def _choice(self, delta: Delta, *, streamed: bool) -> Json:
        choice: Json = {"index": delta.index}
        if self._is_chat:
            choice["delta" if streamed else "message"] = _message(delta, streamed=streamed)
        else:
            choice["text"] = delta.text
        choice["logprobs"] = None
        if self.choices[delta.index].generation.sampling.logprobs is not None:
            choice["logprobs"] = (self._chat_logprobs if self._is_chat else self._logprobs)(delta)
        choice["finish_reason"] = delta.finish_reason
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            data = list(self._tokenizer.bytes_of(id))
            return {"token": self._spell(id), "logprob": _finite(logprob), "bytes": data}

        def with_alternatives(token: Token) -> Json:
            alternatives = [entry(*top) for top in token.top_logprobs]
            return entry(token.id, token.logprob) | {"top_logprobs": alternatives}

        return {"content": self._per_token(delta, "content", with_alternatives)}

    def _logprobs(self, delta: Delta) -> Json:
        fields: dict[str, Callable[[Token], Any]] = {
            "tokens": lambda token: self._spell(token.id),
            "token_logprobs": lambda token: _finite(token.logprob),
            "top_logprobs": self._alternatives,
        }
        arrays = {name: self._per_token(delta, name, build) for name, build in fields.items()}
        return arrays | {"text_offset": delta.offsets}

    def _per_token(
        self, delta: Delta, field: str, build: Callable[[Token], Any]
    ) -> list[Any] | json_pieces.LazyArray:
        """An array with an element for each token. A long one is built while it is being sent."""
        if not delta.echoed and len(delta.tokens) <= _TOKENS_PER_PIECE:
            return list(map(build, delta.tokens))

        def elements(tokens: list[Token], start: int) -> list[Any]:
            return list(map(build, tokens[start : start + _TOKENS_PER_PIECE]))

        def batches() -> Iterator[list[Any] | bytes]:
            for start in range(0, len(delta.echoed), _TOKENS_PER_PIECE):
                key = (delta.index // self._body.n, field, start)
                if key not in self._echoed:  # All choices of a prompt echo the same logprobs.
                    self._echoed[key] = json_pieces.encode_elements(elements(delta.echoed, start))
                yield self._echoed[key]
            for start in range(0, len(delta.tokens), _TOKENS_PER_PIECE):
                yield elements(delta.tokens, start)

        return batches()

    def _alternatives(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None  # Nothing precedes a prompt's first token.
        ranked = (*token.top_logprobs, (token.id, token.logprob))
        return {self._spell(id): _finite(logprob) for id, logprob in ranked}

    def _spell(self, id: int) -> str:
        return (
            f"token_id:{id}" if self._body.return_tokens_as_token_ids else self._tokenizer.spell(id)
        )


def _message(delta: Delta, *, streamed: bool) -> Json:
    message: Json = {} if streamed else {"role": "assistant"}
    message["content"] = delta.text if delta.text or not delta.calls else None
    if delta.reasoning:  # Clients know it under one name or the other.
        message["reasoning_content"] = message["reasoning"] = delta.reasoning
    if delta.calls:
        message["tool_calls"] = [_call(call, streamed=streamed) for call in delta.calls]
    return message


def _call(call: ToolCall, *, streamed: bool) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    position = {"index": call.index} if streamed else {}
    return {**position, "id": call.id, "type": "function", "function": function}


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _MIN_LOGPROB)
