"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from baton.api.body import parse_request
from baton.api.dialects.blocks import Block, BlockDialect
from baton.api.dialects.interface import Caller, Json
from baton.api.dialects.messages_input import MessagesBody
from baton.api.errors import ApiError
from baton.api.output import FinishReason
from baton.api.prepared import PreparedRequest
from baton.api.served import ServedModel

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    499: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_STOP_REASONS = {FinishReason.LENGTH: "max_tokens", FinishReason.TOOL_CALLS: "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop reasoning that has no signature. Baton checks none.


@dataclass
class Messages(BlockDialect[MessagesBody]):
    @staticmethod
    def parse(
        raw: bytes, model: ServedModel, caller: Caller
    ) -> tuple[MessagesBody, PreparedRequest]:
        body = parse_request(raw, MessagesBody)
        shows_thought = body.thinking.display != "omitted"
        return body, model.prepare_chat(
            body.conversation,
            caller.fit(body.params),
            caller.label("msg_"),
            includes_reasoning=shows_thought,
        )

    @staticmethod
    def count_tokens(raw: bytes, model: ServedModel) -> Json:
        body = parse_request(raw, MessagesBody)
        model.adapters.find(body.model)
        return {"input_tokens": len(model.encode_chat(body.conversation, body.add_special_tokens))}

    @staticmethod
    def encode_error(error: ApiError) -> Json:
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        kind = _ERROR_TYPES.get(error.status, usual)
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def encode_start(self) -> Iterator[bytes]:
        return self._encode([{"type": "message_start", "message": self._whole()}])

    def encode_end(self, error: ApiError | None) -> Iterator[bytes]:
        if error := error or self._abort_error:
            return self._encode([self.encode_error(error)])
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._encode([last, {"type": "message_stop"}])

    def _whole(self) -> Json:
        return {
            "id": self.prepared.id,
            "type": "message",
            "role": "assistant",
            "model": self.prepared.model,
            "system_fingerprint": self.version(),
            "content": list(map(_content, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        if self.finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        stop = self.finish.stop_string
        reason = _STOP_REASONS.get(self.finish.reason, "stop_sequence" if stop else "end_turn")
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        """In this API, `input_tokens` leaves the cached tokens out."""
        usage = self.usage()
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "output_tokens": usage.num_output_tokens,
        }

    def _open(self, block: Block) -> Iterator[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if not block.start:
        return {"type": "text", "text": block.text}
    arguments: Json = {}
    if call := block.call:  # `input` must be an object, even if the call was cut.
        arguments = {"_raw": call.arguments} if call.is_cut else json.loads(call.arguments)
    return {"type": "tool_use", "id": block.start.id, "name": block.start.name, "input": arguments}
