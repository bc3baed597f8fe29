"""A conversation and its tools. History comes again every turn, so it is read leniently."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from baton.api.arguments import read_arguments
from baton.api.body import Body

MAX_MESSAGES = 8192
MAX_TOOLS = 128

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def _read_role(role: Any) -> Any:
    return _ROLES.get(role, role) if isinstance(role, str) else role


def _read_content(content: Any) -> Any:
    if isinstance(content, list):
        return "\n".join(map(_read_part, content))
    if isinstance(content, dict) and content.get("type") == "text":
        return _read_part(content)
    return content if isinstance(content, str) else json.dumps(content)  # as tools return them


def _read_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else None
    text = part.get(_TEXT_PARTS[kind]) if isinstance(kind, str) and kind in _TEXT_PARTS else ...
    if not isinstance(text, str | None):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return text or ""


class FunctionCall(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(read_arguments)] = {}


class PastCall(Body):
    id: str | None = None
    type: str = "function"
    function: FunctionCall


class Message(Body):
    # Templates drop a message with another role, and say nothing.
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_read_role)]
    content: Annotated[str, BeforeValidator(_read_content)] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[PastCall] | None, AfterValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_older_fields(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("function_call") and not data.get("tool_calls"):
            data = data | {"tool_calls": [{"function": data["function_call"]}]}
        if isinstance(data, dict) and data.get("refusal") and not data.get("content"):
            data = data | {"content": data["refusal"]}
        return data


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(Body):
    """Every form of tool_choice: whether a call is required, and to which tools it is limited."""

    mode: Literal["none", "auto", "required"]
    names: list[str] | None = None
    is_single: bool = False


def _read_choice(choice: Any) -> Any:
    try:
        match choice:
            case "none" | "auto" | "required":
                return {"mode": choice}
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}:
                return {"mode": mode, "names": [tool["function"]["name"] for tool in tools]}
            case {"function": {"name": name}}:
                return {"mode": "required", "names": [name], "is_single": True}
    except (KeyError, TypeError):
        pass
    raise ValueError('should be "none", "auto", "required", a function or allowed_tools')


class Conversation(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(_read_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def offered_tools(self) -> list[Tool]:
        mode, names = self.tool_choice.mode, self.tool_choice.names
        if mode == "none":
            return []
        return [tool for tool in self.tools if names is None or tool.function.name in names]

    @property
    def allows_many_calls(self) -> bool:
        return self.parallel_tool_calls and not self.tool_choice.is_single
