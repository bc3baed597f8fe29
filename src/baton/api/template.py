"""Renders a conversation with the model's chat template, in Jinja's sandbox."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

from baton.api.errors import ApiError
from baton.api.messages import Conversation
from baton.api.tool_formats import FORMATS, ToolFormat, guess_format
from baton.errors import SetupError
from baton.model.tokenizer import Tokenizer
from baton.settings import Settings

Json = dict[str, Any]

_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS}}\n</tool_call>'
)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer.pretrained
        if settings.chat_template:
            self._tokenizer.chat_template = _read(settings.chat_template)
        source = str(self._tokenizer.chat_template or "")  # There may be several, by name.
        name = settings.tool_call_parser
        self.tool_format: ToolFormat = guess_format(source) if name == "auto" else FORMATS[name]
        self._knows_tools = "tools" in source
        self._knows_calls = "tool_calls" in source
        self._reserved = {
            "messages",
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
        }

    def render(self, conversation: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError(
                400,
                "This model has no chat template. Use /v1/completions, or start Baton with "
                "--chat-template FILE.",
                param="messages",
            )
        for name in sorted(self._reserved & conversation.chat_template_kwargs.keys()):
            problem = f"chat_template_kwargs: {name} is not a variable that a request may set."
            raise ApiError(400, problem, param="chat_template_kwargs")
        messages = [message.model_dump(exclude_none=True) for message in conversation.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.offered_tools]
        messages = self._fit_calls(messages)
        if tools and not self._knows_tools:
            messages = _with_instructions(messages, tools)
        effort = conversation.reasoning_effort
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=conversation.add_generation_prompt
                and not conversation.continue_final_message,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **({"reasoning_effort": effort} if effort else {})
                | conversation.chat_template_kwargs,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"The chat template refused the messages: {str(error)[:300]}"
            raise ApiError(400, problem, param="messages") from error
        return text

    def _fit_calls(self, messages: list[Json]) -> list[Json]:
        """Put past calls into a form that this template neither drops nor refuses."""
        fitted = []
        for message in messages:
            calls = message.get("tool_calls", [])
            if self.tool_format.id_length:
                for holder, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
                    if holder is not message or message["role"] == "tool":
                        holder[key] = _short_id(holder.get(key, ""), self.tool_format.id_length)
            if calls and not self._knows_calls:
                texts = [message["content"], *(_spell_call(call["function"]) for call in calls)]
                fitted.append({"role": message["role"], "content": "\n".join(filter(None, texts))})
            elif calls and self.tool_format.one_call_a_message:
                fitted += [message | {"tool_calls": [call]} for call in calls]
            else:
                fitted.append(message)
        return fitted


def _with_instructions(messages: list[Json], tools: list[Json]) -> list[Json]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = _TOOL_INSTRUCTIONS.format(tools=listed)
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _spell_call(function: Json) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


def _short_id(id: str, length: int) -> str:
    if len(id) == length and id.isalnum():
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:length]


def _read(file: str) -> str:
    try:
        template = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read --chat-template {file}: {error}.") from error
    if not template.strip():
        raise SetupError(f"--chat-template {file} is empty.")
    return template
