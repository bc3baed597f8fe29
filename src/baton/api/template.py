"""Renders a conversation with the model's chat template, in Jinja's sandbox."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from baton.api.conversation import Conversation
from baton.api.errors import ApiError
from baton.api.tool_formats import FORMATS, ToolFormat, guess_format
from baton.errors import SetupError
from baton.model.tokenizer import Tokenizer
from baton.settings import Settings

Json = dict[str, Any]

_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"
_EXAMPLE_CALL = '{"name": NAME, "arguments": ARGUMENTS}'
_PROBE = "Zq7probe"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer.pretrained
        self._is_given = bool(settings.chat_template)
        if settings.chat_template:
            self._tokenizer.chat_template = _read(settings.chat_template)
        source = str(self._tokenizer.chat_template or "")  # It may be a dict of named templates.
        name = settings.tool_call_parser
        self.tool_format: ToolFormat = guess_format(source) if name == "auto" else FORMATS[name]
        # Templates silently drop what they do not support, so each feature is probed with a marker.
        user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": _PROBE}
        self._knows_system = self._shows([system, user])
        self._knows_tools = self._shows([user], [_example_tool(_PROBE)])
        self._knows_calls = self._shows([user, *_example_exchange(_PROBE, "1")])
        exchange = self._fit_calls(_example_exchange("f", _PROBE))
        self._knows_results = self._shows([user, *exchange])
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
            messages = _with_instructions(messages, tools, self.tool_format)
        messages = self._fit_roles(messages)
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

    def _shows(self, messages: list[Json], tools: list[Json] | None = None) -> bool:
        try:
            return _PROBE in self._tokenizer.apply_chat_template(messages, tools, tokenize=False)
        except TemplateSyntaxError as error:
            if not self._is_given:
                return False  # The model still serves completions.
            problem = f"--chat-template has an error in line {error.lineno}: {error.message}"
            raise SetupError(problem) from error
        except Exception:
            return False

    def _fit_roles(self, messages: list[Json]) -> list[Json]:
        """Turns messages whose role the template lacks into user messages.

        They are merged with adjacent user messages, as many templates require alternating turns.
        """
        fitted: list[Json] = []
        was_changed = False
        is_known = {"system": self._knows_system, "tool": self._knows_results}
        for message in messages:
            role, text = message["role"], message["content"]
            is_changed = not is_known.get(role, True)
            if is_changed:
                text = f"<tool_response>\n{text}\n</tool_response>" if role == "tool" else text
                message = {"role": "user", "content": text}
            follows_user = fitted and fitted[-1]["role"] == message["role"] == "user"
            if follows_user and (is_changed or was_changed):
                message = message | {"content": f"{fitted.pop()['content']}\n\n{text}"}
            fitted.append(message)
            was_changed = is_changed
        return fitted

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
                spelled = (self.tool_format.spell(_dump(call["function"])) for call in calls)
                texts = [message["content"], *spelled]
                fitted.append({"role": message["role"], "content": "\n".join(filter(None, texts))})
            elif calls and self.tool_format.one_call_a_message:
                if message["content"]:  # The template drops text that stands beside a call.
                    fitted.append({"role": message["role"], "content": message["content"]})
                fitted += [message | {"content": "", "tool_calls": [call]} for call in calls]
            else:
                fitted.append(message)
        return fitted


def _with_instructions(messages: list[Json], tools: list[Json], form: ToolFormat) -> list[Json]:
    listed = "\n".join(_dump(tool["function"]) for tool in tools)
    text = _TOOL_INSTRUCTIONS.format(tools=listed, example=form.spell(_EXAMPLE_CALL))
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _example_tool(name: str) -> Json:
    parameters = {"type": "object", "properties": {}}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function}


def _example_exchange(name: str, result: str) -> list[Json]:
    call = {"id": "a23456789", "type": "function", "function": {"name": name, "arguments": {}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": call["id"]},
    ]


def _dump(function: Json) -> str:
    return json.dumps(function, ensure_ascii=False)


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
