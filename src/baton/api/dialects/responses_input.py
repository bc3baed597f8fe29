"""Reads a request to /v1/responses as a conversation."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from baton.api.body import Body, FieldError
from baton.api.conversation import (
    BAD_TOOL_CHOICE,
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatMessage,
    Conversation,
    Function,
    Tool,
    ToolChoice,
    join_turns,
)
from baton.api.dialects.blocks import BlockBody
from baton.api.errors import ApiError
from baton.api.ignored import log_ignored
from baton.api.params import GenerationParams, NumTokens, ResponseFormat

_STATELESS = "this needs stored state, and Baton stores none; send the whole conversation as input"
_KNOWN_TOOL_TYPES = ("function", "custom", "namespace")
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


def flat_name(namespace: Any, name: Any) -> Any:
    """The model sees one list of functions, so a namespace becomes a part of the name."""
    if namespace and isinstance(namespace, str) and isinstance(name, str):
        return f"{namespace.rstrip('_')}__{name}"
    return name


def _read_item(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    match item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            return item
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            return {"role": "assistant", "content": parts}
        case "function_call" | "custom_tool_call" as kind:
            is_custom = kind == "custom_tool_call"
            arguments = {"input": item.get("input")} if is_custom else item.get("arguments")
            name = flat_name(item.get("namespace"), item.get("name"))
            call = {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            return {
                "role": "tool",
                "tool_call_id": item.get("call_id"),
                "content": item.get("output"),
            }
        case "item_reference":
            raise ValueError(f"a reference to an item: {_STATELESS}")
        case other:
            raise ValueError(f"items of the type {other!r:.80} are not supported")


def _read_input(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesTool(Body):
    type: str = "function"
    name: Annotated[str, Field(max_length=256)] = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: dict[str, Any] = {}
    tools: Annotated[list["ResponsesTool"], Field(max_length=MAX_TOOLS)] = []
    namespace: str | None = Field(None, exclude=True)  # `ResponsesBody.functions` sets it.

    @model_validator(mode="after")
    def _needs_a_name(self) -> "ResponsesTool":
        if self.type in _KNOWN_TOOL_TYPES and not self.name:
            raise ValueError("a tool needs a name, beside its type")
        return self

    def as_function(self, name: str) -> Tool:
        """A custom tool takes free text, which the model gives as the one argument `input`."""
        description, parameters = self.description, self.parameters
        if self.type == "custom":
            parameters = _CUSTOM_PARAMETERS
            if grammar := self.format.get("definition"):
                description += f"\nThe input must follow this grammar:\n{grammar}"
        fields: dict[str, Any] = {"parameters": parameters} if parameters else {}
        function = Function.model_construct(
            name=name, description=description, strict=self.strict, **fields
        )
        return Tool.model_construct(function=function)


def _read_choice(choice: Any) -> Any:
    def name_of(tool: Any) -> Any:
        return flat_name(tool.get("namespace"), tool["name"])

    try:
        match choice:
            case "none" | "auto" | "required":
                return {"mode": choice, "given": choice}
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
                names = [name_of(tool) for tool in tools if "name" in tool]
                return {"mode": mode, "names": names, "given": choice}
            case {"type": "function" | "custom", "name": _}:
                names = [name_of(choice)]
                return {"mode": "required", "names": names, "is_single": True, "given": choice}
    except (AttributeError, TypeError):
        pass
    raise ValueError(BAD_TOOL_CHOICE)


class ResponsesChoice(ToolChoice):
    given: Any = "auto"


class TextOptions(Body):
    format: ResponseFormat = ResponseFormat()


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesBody(BlockBody):
    input: Annotated[
        list[Annotated[ChatMessage, BeforeValidator(_read_item)]],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(_read_input),
    ] = []
    instructions: str | None = None
    max_output_tokens: NumTokens | None = None
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ResponsesChoice, BeforeValidator(_read_choice)] = ResponsesChoice(
        mode="auto"
    )
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = {}
    chat_template_kwargs: dict[str, Any] = {}
    top_logprobs: Literal[0] = 0
    store: bool = False  # Clients send true by default, and rarely ask for the response again.

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            if data.get(name):
                raise FieldError(name, _STATELESS)
        return data

    @cached_property
    def echoed_tools(self) -> list[dict[str, Any]]:
        known = (tool for tool in self.tools if tool.type in _KNOWN_TOOL_TYPES)
        return [tool.model_dump(exclude_unset=True) | {"type": tool.type} for tool in known]

    @cached_property
    def functions(self) -> dict[str, ResponsesTool]:
        """The tools that the client runs, by the names that the model sees."""
        found = {}
        for outer in self.tools:
            namespace = outer.name if outer.type == "namespace" else None
            for tool in outer.tools if namespace else [outer]:
                if tool.type in ("function", "custom"):
                    own = tool.model_copy(update={"namespace": namespace})
                    found[flat_name(namespace, tool.name)] = own
                else:
                    log_ignored("tool type", [tool.type])
        return found

    @property
    def conversation(self) -> Conversation:
        first = [ChatMessage(role="system", content=self.instructions)] if self.instructions else []
        if not (messages := first + join_turns(self.input)):
            raise ApiError(400, "input: there is nothing to respond to.", param="input")
        if len(functions := self.functions) > MAX_TOOLS:
            raise ApiError(
                400, f"tools: there may be {MAX_TOOLS} in all namespaces.", param="tools"
            )
        return Conversation.model_construct(
            messages=messages,
            tools=[tool.as_function(name) for name, tool in functions.items()],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    @property
    def params(self) -> GenerationParams:
        update: dict[str, Any] = {}
        if self.max_output_tokens is not None:
            update["max_tokens"] = self.max_output_tokens
        if self.text.format.type != "text":
            update["response_format"] = self.text.format
        return self.model_copy(update=update)
