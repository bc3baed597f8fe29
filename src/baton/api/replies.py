"""The JSON of replies and of their chunks."""

from typing import Any

from baton.api.choice import Choice, Delta
from baton.api.schemas import ChatBody
from baton.api.served import Order
from baton.api.tokenizer import Tokenizer

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class Reply:
    def __init__(self, order: Order, tokenizer: Tokenizer) -> None:
        self.choices = [
            Choice(index, generation, order.body.stop, tokenizer)
            for index, generation in enumerate(order.generations)
        ]
        self._order = order
        self._tokenizer = tokenizer
        self._is_chat = isinstance(order.body, ChatBody)

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta, "message") for delta in deltas]
        return self._envelope("chat.completion", choices) | {"usage": self.usage()}

    def opening_chunks(self) -> list[Json]:
        if not self._is_chat:
            return []
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [self._chunk([{"index": choice.index, **opening}]) for choice in self.choices]

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(delta, "delta")])

    def closing_chunks(self) -> list[Json]:
        if not self._order.body.stream_options.include_usage:
            return []
        return [self._chunk([]) | {"usage": self.usage()}]

    def usage(self) -> Json:
        num_prompt = sum(len(choice.generation.prompt) for choice in self.choices)
        num_completion = sum(choice.num_tokens for choice in self.choices)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.num_cached for c in self.choices)},
        }

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope("chat.completion.chunk", choices)

    def _envelope(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            "id": self._order.id,
            "object": chat_object if self._is_chat else "text_completion",
            "created": self._order.created,
            "model": self._order.model,
            "choices": choices,
        }

    def _choice(self, delta: Delta, chat_key: str) -> Json:
        choice: Json = {"index": delta.index}
        if not self._is_chat:
            choice["text"] = delta.text
        elif chat_key == "message":
            choice[chat_key] = {"role": "assistant", "content": delta.text}
        else:
            choice[chat_key] = {"content": delta.text}
        choice["logprobs"] = None
        if self.choices[delta.index].generation.sampling.logprobs is not None:
            choice["logprobs"] = (self._chat_logprobs if self._is_chat else self._logprobs)(delta)
        choice["finish_reason"] = delta.finish_reason
        if self._order.body.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            data = list(self._tokenizer.bytes_of(id))
            return {"token": self._spell(id), "logprob": _finite(logprob), "bytes": data}

        return {
            "content": [
                entry(token.id, token.logprob)
                | {"top_logprobs": [entry(*top) for top in token.top_logprobs]}
                for token in delta.tokens
            ]
        }

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [self._spell(token.id) for token in delta.tokens],
            "token_logprobs": [_finite(token.logprob) for token in delta.tokens],
            "top_logprobs": [
                {
                    self._spell(id): _finite(logprob)
                    for id, logprob in (*token.top_logprobs, (token.id, token.logprob))
                }
                for token in delta.tokens
            ],
            "text_offset": delta.offsets,
        }

    def _spell(self, id: int) -> str:
        """Part of a character is spelled as OpenAI does, so that no two tokens look alike."""
        data = self._tokenizer.bytes_of(id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _MIN_LOGPROB)
