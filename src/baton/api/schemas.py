"""The bodies of the generation routes."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from baton.api.arguments import read_arguments
from baton.api.body import Body

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
NumTokens = Annotated[int, Field(ge=0, lt=2**63)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# Parameters that would change the answer, with the values that would not.
_UNSUPPORTED: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "logit_bias": [{}],
    "stop_token_ids": [[]],
    "tools": [[]],
    "functions": [[]],
    "response_format": [{"type": "text"}],
    "structured_outputs": [{}],
    "use_beam_search": [False],
}


def _list_stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [s for s in stops if s != ""] if isinstance(stops, list) else stops


def _flatten_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _check_prompt(prompt: Any) -> Any:
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and all(type(token) is int for token in prompt)
    ):
        return prompt
    raise ValueError("should be a string or a list of token ids")


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: NumTokens | None = None
    max_completion_tokens: NumTokens | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**63)] | None = None
    seed: Int64 | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOP_STRINGS),
        BeforeValidator(_list_stops),
    ] = Field(default_factory=list)
    ignore_eos: bool = False
    priority: Int64 = 0
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in _UNSUPPORTED.items():
            if data.get(name) is not None and data[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        return data


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[int], BeforeValidator(_check_prompt)]
    logprobs: NumLogprobs | None = None


class FunctionCall(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(read_arguments)] = Field(
        default_factory=dict
    )


class ToolCall(Body):
    id: str | None = None
    type: str = "function"
    function: FunctionCall


class ChatMessage(Body):
    role: Annotated[str, AfterValidator(lambda role: "system" if role == "developer" else role)]
    content: Annotated[str, BeforeValidator(_flatten_content)] = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall] | None, AfterValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class ChatBody(GenerationBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
