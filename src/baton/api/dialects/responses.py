"""OpenAI's /v1/responses, without stored state."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from baton.api.body import parse_request
from baton.api.dialects.blocks import Block, BlockDialect, named_events
from baton.api.dialects.interface import Caller, Json
from baton.api.dialects.openai import OpenAIDialect
from baton.api.dialects.responses_input import ResponsesBody, ResponsesTool
from baton.api.errors import CONTEXT_OVERFLOW, ApiError
from baton.api.prepared import PreparedRequest
from baton.api.served import ServedModel

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "text": "response.output_text"}


@dataclass
class Responses(BlockDialect[ResponsesBody]):
    _numbers: Iterator[int] = field(default_factory=count)

    @staticmethod
    def parse(
        raw: bytes, model: ServedModel, caller: Caller
    ) -> tuple[ResponsesBody, PreparedRequest]:
        body, labels = parse_request(raw, ResponsesBody), caller.label("resp_")
        body.echoed_tools  # noqa: B018  (Fills the slow cached property off the event loop.)
        try:
            return body, model.prepare_chat(body.conversation, caller.fit(body.params), labels)
        except ApiError as error:
            raise _as_stream(error, body, model.name) from None

    @staticmethod
    def encode_error(error: ApiError) -> Json:
        return OpenAIDialect.encode_error(error)

    def refusal(self, error: ApiError) -> ApiError:
        return _as_stream(error, self.body, self.prepared.model)

    def encode_start(self) -> Iterator[bytes]:
        response = self._describe()
        kinds = ("response.created", "response.in_progress")
        return self._encode({"type": kind, "response": response} for kind in kinds)

    def encode_end(self, error: ApiError | None) -> Iterator[bytes]:
        error = error or self._abort_error
        response = self._whole() | (_failure(error) if error else {})
        return self._encode([{"type": f"response.{response['status']}", "response": response}])

    def _encode(self, events: Iterable[Json]) -> Iterator[bytes]:
        return named_events(event | {"sequence_number": next(self._numbers)} for event in events)

    def _describe(self) -> Json:
        prepared = self.prepared
        response = _describe(self.body, prepared.id, prepared.model, prepared.created)
        return response | {"system_fingerprint": self.version()}

    def _whole(self) -> Json:
        usage = self.usage()
        is_cut = self.finish is not None and self.finish.reason == "length"
        return self._describe() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self.blocks)),
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
                "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            },
        }

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.start else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.start:
            yield self._event("response.content_part.added", block, part=_part(block))

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if not block.start:
            yield self._event(f"{_TEXT_EVENTS[block.kind]}.delta", block, delta=text, logprobs=[])
        elif self._tool_of(block).type != "custom":
            yield self._event("response.function_call_arguments.delta", block, delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if not block.start:
            yield self._event(
                f"{_TEXT_EVENTS[block.kind]}.done", block, text=block.text, logprobs=[]
            )
            yield self._event("response.content_part.done", block, part=_part(block))
        elif item["type"] == "custom_tool_call":
            yield self._event("response.custom_tool_call_input.delta", block, delta=item["input"])
            yield self._event("response.custom_tool_call_input.done", block, input=item["input"])
        else:
            fields = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("response.function_call_arguments.done", block, **fields)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        return {"type": kind, **place, **({} if block.start else {"content_index": 0}), **fields}

    def _item(self, block: Block) -> Json:
        is_whole = block.is_closed and not block.is_cut
        item: Json = {"id": self._id_of(block), "status": "completed" if is_whole else "incomplete"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if not block.start:
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        tool = self._tool_of(block)
        item |= {"call_id": block.start.id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        arguments = block.call.arguments if block.call and not self.body.stream else block.text
        if tool.type != "custom":
            return item | {"type": "function_call", "arguments": arguments}
        given = json.loads(arguments) if block.call and not block.is_cut else {}
        has_input = given.keys() == {"input"} and isinstance(given["input"], str)
        return item | {
            "type": "custom_tool_call",
            "input": given["input"] if has_input else arguments,
        }

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.prepared.id.removeprefix('resp_')}{block.index}"

    def _tool_of(self, block: Block) -> ResponsesTool:
        assert block.start is not None
        unknown = ResponsesTool.model_construct(name=block.start.name)
        return self.body.functions.get(block.start.name, unknown)


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _describe(body: ResponsesBody, id: str, model: str, created: int) -> Json:
    """A response that has no output yet."""
    return {
        "id": id,
        "object": "response",
        "created_at": created,
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "text": {
            "format": body.text.format.model_dump(by_alias=True, exclude_unset=True)
            | {"type": body.text.format.type}
        },
        "tool_choice": body.tool_choice.given,
        "tools": body.echoed_tools,
    }


def _failure(error: ApiError) -> Json:
    code = {429: "rate_limit_exceeded", 400: "invalid_prompt"}.get(error.status, "server_error")
    code = CONTEXT_OVERFLOW if error.code == CONTEXT_OVERFLOW else code
    return {"status": "failed", "error": {"code": code, "message": str(error)}}


def _as_stream(error: ApiError, body: ResponsesBody, model: str) -> ApiError:
    """Codex shortens its history only if a stream fails with this code, as OpenAI's does."""
    if body.stream and error.code == CONTEXT_OVERFLOW:
        response = _describe(body, f"resp_{uuid.uuid4().hex}", model, int(time.time()))
        events = [
            {"type": "response.created", "response": response, "sequence_number": 0},
            {
                "type": "response.failed",
                "response": response | _failure(error),
                "sequence_number": 1,
            },
        ]
        error.events = b"".join(named_events(events))
    return error
