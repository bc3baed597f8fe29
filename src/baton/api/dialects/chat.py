"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from typing import Literal

from baton.api.body import parse_request
from baton.api.conversation import Conversation
from baton.api.dialects.interface import Caller, Json
from baton.api.dialects.openai import OpenAIBody, OpenAIDialect, finite, per_token
from baton.api.output import CallArguments, CallStart, Delta, Reasoning, Text, ToolCall
from baton.api.params import NumLogprobs
from baton.api.prepared import PreparedRequest
from baton.api.served import Logprobs, ServedModel
from baton.core.protocol.step import Token


class ChatBody(OpenAIBody, Conversation):
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    echo: Literal[False] = False
    separate_reasoning: bool = True
    include_reasoning: bool = True


class ChatCompletions(OpenAIDialect[ChatBody]):
    WHOLE_OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"

    @staticmethod
    def parse(raw: bytes, model: ServedModel, caller: Caller) -> tuple[ChatBody, PreparedRequest]:
        body = parse_request(raw, ChatBody)
        num_logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        return body, model.prepare_chat(
            body,
            caller.fit(body.params),
            caller.label("chatcmpl-"),
            Logprobs(num_logprobs, body.prompt_logprobs),
            separates_reasoning=body.separate_reasoning,
            includes_reasoning=body.include_reasoning,
        )

    def encode_whole(self, choices: list[Delta]) -> Json:
        return super().encode_whole(choices) | self._prompt_fields(choices[0])

    def encode_start(self) -> Iterator[bytes]:
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        for index in range(len(self.prepared.generations)):
            yield from self._chunk([{"index": index, **opening}], **self._prompt_fields(Delta(0)))

    def _content(self, delta: Delta) -> Json:
        text, reasoning = delta.text_of(Text), delta.text_of(Reasoning)
        calls = self._calls(delta)
        message: Json = {"content": text if text or not calls else None}
        if reasoning:  # Some clients read the first name, and some the second.
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return (
            {"delta": message} if self.body.stream else {"message": {"role": "assistant"} | message}
        )

    def _calls(self, delta: Delta) -> list[Json]:
        in_pieces = self.body.stream and self.prepared.streams_arguments
        calls: dict[int, Json] = {}
        for event in delta.events:
            if (
                isinstance(event, CallStart | ToolCall)
                and isinstance(event, CallStart) == in_pieces
            ):
                arguments = event.arguments if isinstance(event, ToolCall) else ""
                function = {"name": event.name, "arguments": arguments}
                calls[event.index] = {"id": event.id, "type": "function", "function": function}
            elif in_pieces and isinstance(event, CallArguments):
                calls.setdefault(event.index, {"function": {}})["function"]["arguments"] = (
                    event.text
                )
        return [
            {"index": index} | call if self.body.stream else call for index, call in calls.items()
        ]

    def _logprobs(self, delta: Delta) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            data = list(self.tokenizer.bytes_of(id))
            return {"token": self._spell(id), "logprob": finite(logprob), "bytes": data}

        def with_alternatives(token: Token) -> Json:
            alternatives = [entry(*top) for top in self._top(token)]
            return entry(token.id, token.logprob) | {"top_logprobs": alternatives}

        return {"content": per_token(delta.tokens, with_alternatives)}
