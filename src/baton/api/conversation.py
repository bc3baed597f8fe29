"""A conversation and its tools, in the form that chat templates expect.

Messages are read leniently. A client sends the history again on every turn, so one refused message
would end the conversation for good.
"""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    model_validator,
)

from baton.api.arguments import dump, read_arguments
from baton.api.body import Body

MAX_MESSAGES = 8192
MAX_TOOLS = 128
BAD_TOOL_CHOICE = 'should be "none", "auto", "required", a function or allowed_tools'

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
_PART_HINTS = {"annotations", "cache_control"}
_MEDIA_PARTS = (
    "image",
    "image_url",
    "input_image",
    "audio_url",
    "input_audio",
    "video_url",
    "input_file",
)


def _read_role(role: Any) -> Any:
    return _ROLES.get(role, role) if isinstance(role, str) else role


def _read_content(content: Any, info: ValidationInfo) -> str:
    if isinstance(content, str):
        return content
    texts = [_read_part(part) for part in (content if isinstance(content, list) else [content])]
    if None not in texts:
        return "\n".join(text or "" for text in texts)
    if _has_media(content) or (isinstance(content, list) and info.data.get("role") != "tool"):
        raise ValueError(
            "this server takes no images, audio, video or files, even for a multimodal model; "
            'only parts like {"type": "text", "text": "..."} are supported'
        )
    return dump(content)  # Tools may return any JSON.


def _read_part(part: Any) -> str | None:
    """The text of a content part, or None if the part holds anything other than text."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    kind = part.get("type") or "text"
    if not isinstance(kind, str) or kind not in _TEXT_PARTS:
        return None
    text = part.get(_TEXT_PARTS[kind])
    if part.get("type") and isinstance(text, str):
        return text
    others = {name for name, value in part.items() if value is not None} - {"type", "text"}
    return None if others - _PART_HINTS or not isinstance(text, str | None) else text or ""


def _has_media(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    return any(isinstance(part, dict) and part.get("type") in _MEDIA_PARTS for part in parts)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _read_reasoning(value: Any) -> str:
    """The text of past reasoning, which each client sends in a shape of its own.

    Encrypted reasoning has no text.
    """
    if isinstance(value, list):
        return "\n".join(filter(None, map(_read_reasoning, value)))
    if isinstance(value, dict):
        keys = ("thinking", "reasoning", "text", "content", "summary")
        return next(filter(None, (_read_reasoning(value.get(key)) for key in keys)), "")
    return value if isinstance(value, str) else ""


Content = Annotated[str, BeforeValidator(_read_content)]
# Some clients send integers as call ids.
CallId = Annotated[str, BeforeValidator(lambda id: str(id) if type(id) is int else id)]


class FunctionCall(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(read_arguments)] = {}


class PastCall(Body):
    id: CallId | None = None
    type: str = "function"
    function: FunctionCall


class ChatMessage(Body):
    # Other roles are refused, because chat templates would silently drop their messages.
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_read_role)]
    content: Content = ""
    name: str | None = None
    reasoning_content: Annotated[str | None, BeforeValidator(_read_reasoning)] = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Annotated[list[PastCall] | None, AfterValidator(lambda calls: calls or None)] = None
    tool_call_id: CallId | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_older_fields(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("function_call") and not data.get("tool_calls"):
            data = data | {"tool_calls": [{"function": data["function_call"]}]}
        if isinstance(data, dict) and data.get("refusal") and not data.get("content"):
            data = data | {"content": data["refusal"]}
        return data

    @model_validator(mode="before")
    @classmethod
    def _set_reasoning_apart(cls, data: Any) -> Any:
        match data:
            case {"role": "assistant", "content": list(parts)} if any(map(_is_reasoning, parts)):
                thoughts = list(filter(_is_reasoning, parts))
                others = [part for part in parts if not _is_reasoning(part)]
                return data | {"content": others, "reasoning_content": thoughts}
        return data


def join_turns(messages: list[ChatMessage], *other_roles: str) -> list[ChatMessage]:
    """Some APIs have a message for each part of a turn: its reasoning, its text, and each call."""
    joined: list[ChatMessage] = []
    for role, group in groupby(messages, lambda message: message.role):
        if role not in ("assistant", *other_roles):
            joined += group
            continue
        parts = list(group)
        turn = {
            "content": "\n".join(part.content for part in parts if part.content),
            "reasoning_content": "\n".join(filter(None, (p.reasoning_content for p in parts)))
            or None,
            "tool_calls": [call for part in parts for call in part.tool_calls or []] or None,
        }
        joined.append(parts[0].model_copy(update=turn))
    return joined


class Function(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)  # The chat template must not see this.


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
    raise ValueError(BAD_TOOL_CHOICE)


class Conversation(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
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
    def starts_a_turn(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    @property
    def allows_many_calls(self) -> bool:
        return self.parallel_tool_calls and not self.tool_choice.is_single
