"""OpenAI's /v1/chat/completions."""

import uuid
from collections.abc import Iterator
from typing import Literal

from baton.api.body import parse_body
from baton.api.conversation import Conversation
from baton.api.dialects.interface import Json
from baton.api.dialects.openai import OpenAIBody, OpenAIDialect, finite, per_token
from baton.api.output import Delta, Reasoning, Text, ToolCall
from baton.api.params import NumLogprobs
from baton.api.prepared import PreparedRequest
from baton.api.served import ServedModel
from baton.core.protocol.messages import Labels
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
    def parse(
        raw: bytes, model: ServedModel, client_id: str | None
    ) -> tuple[ChatBody, PreparedRequest]:
        body = parse_body(raw, ChatBody)
        return body, model.prepare_chat(
            body,
            body.params,
            Labels(f"chatcmpl-{uuid.uuid4().hex}", client_id),
            logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
            separates_reasoning=body.separate_reasoning,
            includes_reasoning=body.include_reasoning,
        )

    def encode_start(self) -> Iterator[bytes]:
        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        for index in range(len(self.prepared.generations)):
            yield from self._chunk([{"index": index, **opening}])

    def _content(self, delta: Delta) -> Json:
        text, reasoning = delta.text_of(Text), delta.text_of(Reasoning)
        calls = [self._call(event) for event in delta.events if isinstance(event, ToolCall)]
        message: Json = {"content": text if text or not calls else None}
        if reasoning:  # Some clients read the first name, and some the second.
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return (
            {"delta": message} if self.body.stream else {"message": {"role": "assistant"} | message}
        )

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        position = {"index": call.index} if self.body.stream else {}
        return {**position, "id": call.id, "type": "function", "function": function}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            data = list(self.tokenizer.bytes_of(id))
            return {"token": self._spell(id), "logprob": finite(logprob), "bytes": data}

        def with_alternatives(token: Token) -> Json:
            alternatives = [entry(*top) for top in token.top_logprobs]
            return entry(token.id, token.logprob) | {"top_logprobs": alternatives}

        return {"content": per_token(delta.tokens, with_alternatives)}
