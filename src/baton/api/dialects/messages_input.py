"""Reads a request to Anthropic's /v1/messages as a conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton.api.body import Body
from baton.api.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatMessage,
    Content,
    Conversation,
    Function,
    Tool,
    ToolChoice,
    join_turns,
)
from baton.api.dialects.blocks import BlockBody
from baton.api.errors import ApiError
from baton.api.ignored import log_ignored
from baton.api.params import GenerationParams, ResponseFormat, Stops


def _read_block(role: Any, block: Any) -> dict[str, Any]:
    match block:
        case {"type": "tool_use"}:
            function = {"name": block.get("name"), "arguments": block.get("input")}
            return {"role": role, "tool_calls": [{"id": block.get("id"), "function": function}]}
        case {"type": "tool_result"}:
            content = block.get("content")
            if block.get("is_error"):
                content = ["Error:", *(content if isinstance(content, list) else [content or ""])]
            return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
        case {"type": "document", "source": {"type": "text", "data": text}}:
            parts = [block.get("title"), block.get("context"), text]
            return {"role": role, "content": list(filter(None, parts))}
    return {"role": role, "content": [block]}


def _read_message(message: Any) -> Any:
    """Each block becomes a message."""
    if isinstance(message, dict) and isinstance(blocks := message.get("content"), list) and blocks:
        return [_read_block(message.get("role"), block) for block in blocks]
    return [message]


class MessagesTool(Body):
    type: str = "custom"
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class MessagesChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    display: str | None = None


class OutputConfig(Body):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(BlockBody):
    messages: Annotated[
        list[Annotated[list[ChatMessage], BeforeValidator(_read_message)]],
        Field(min_length=1, max_length=MAX_MESSAGES),
    ]
    system: Content = ""
    stop_sequences: Stops = []
    tools: Annotated[list[MessagesTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: MessagesChoice = MessagesChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the older name of output_config.format
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def conversation(self) -> Conversation:
        first = [ChatMessage(role="system", content=self.system)] if self.system else []
        messages = join_turns([own for blocks in self.messages for own in blocks], "user")
        if len(messages) > MAX_MESSAGES:
            problem = f"messages: there may be {MAX_MESSAGES:,}, with each tool result as one."
            raise ApiError(400, problem, param="messages")
        choice, last = self.tool_choice, messages[-1]
        is_named, is_prefilled = choice.type == "tool", last.role == "assistant"
        effort = self.output_config.effort or "medium"
        return Conversation.model_construct(
            messages=first + messages,
            tools=self._functions(),
            tool_choice=ToolChoice(
                mode=choice.type if choice.type in ("auto", "none") else "required",
                names=[choice.name] if is_named else None,
                is_single=is_named,
            ),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=is_prefilled and bool(last.content) and not last.tool_calls,
            reasoning_effort="none" if self.thinking.type == "disabled" else effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    @property
    def params(self) -> GenerationParams:
        update: dict[str, Any] = {"stop": self.stop_sequences or self.stop}
        if form := self.output_config.format or self.output_format:
            update["response_format"] = form
        return self.model_copy(update=update)

    def _functions(self) -> list[Tool]:
        """Anthropic's own tools have no schema, since only its models know them."""
        log_ignored("tool type", [tool.type for tool in self.tools if tool.input_schema is None])
        functions = (
            Function(name=t.name, description=t.description, parameters=schema, strict=t.strict)
            for t in self.tools
            if (schema := t.input_schema) is not None
        )
        return [Tool(function=function) for function in functions]
