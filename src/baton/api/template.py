"""Renders a conversation with the model's chat template, in Jinja's sandbox."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from baton.api.conversation import ChatMessage, Conversation
from baton.api.errors import ApiError
from baton.api.fitting import Chat, Json, fit
from baton.api.markup.formats import REASONING_FORMATS, TOOL_FORMATS, guess_format
from baton.errors import SetupError
from baton.model.tokenizer import Tokenizer
from baton.settings import Settings


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer.pretrained
        if settings.chat_template:
            self._tokenizer.chat_template = _read(settings.chat_template)
            self._check_syntax()
        given = self._tokenizer.chat_template or ""
        source = "\n".join(given.values()) if isinstance(given, dict) else given
        tools = TOOL_FORMATS.get(settings.tool_call_parser) or guess_format(TOOL_FORMATS, source)
        self.tool_format = tools or TOOL_FORMATS["hermes"]
        reasoning = REASONING_FORMATS.get(settings.reasoning_parser)
        reasoning = reasoning or guess_format(REASONING_FORMATS, source)
        self.is_for_reasoning = bool(reasoning)
        self.reasoning_format = reasoning or REASONING_FORMATS["qwen3"]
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
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.offered_tools]
        chat = Chat(list(map(self._describe, conversation.messages)), tools, self.tool_format)
        render = partial(self._render, conversation)
        chat = fit(chat, render)
        try:
            text = render(chat)
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"The chat template refused the messages: {str(error)[:300]}"
            cause = f"The chat template has raised {type(error).__name__}."
            raise ApiError(400, problem, param="messages", cause=cause) from error
        is_off = conversation.reasoning_effort == "none" and conversation.starts_a_turn
        return self._end_thought(text) if is_off and self.is_for_reasoning else text

    def opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.reasoning_format.opener.rstrip())

    def closes_thought(self, prompt: str) -> bool:
        form = self.reasoning_format
        before, ending, rest = prompt.rpartition(form.closer + form.after)
        if form.closer in form.framing and before.rfind(form.opener) <= before.rfind(form.closer):
            return False  # The same marker ends every turn, and this turn was not reasoning.
        return bool(ending) and not rest.strip()

    def _end_thought(self, prompt: str) -> str:
        """Closes the reasoning in the prompt, since not every template can switch it off."""
        if self.closes_thought(prompt):
            return prompt
        form = self.reasoning_format
        return prompt + form.opener * (not self.opens_thought(prompt)) + form.closer + form.after

    def _describe(self, message: ChatMessage) -> Json:
        described = message.model_dump(exclude_none=True)
        if (key := self.reasoning_format.history_key) and message.reasoning_content:
            described[key] = message.reasoning_content
        return described

    def _render(self, conversation: Conversation, chat: Chat) -> str:
        variables: dict[str, Any] = {}
        if effort := conversation.reasoning_effort:
            variables = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            variables["reasoning_effort"] = "low" if effort == "none" else effort
        text: str = self._tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools or None,
            add_generation_prompt=conversation.starts_a_turn,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **variables | conversation.chat_template_kwargs,
        )
        return text

    def _check_syntax(self) -> None:
        try:
            self._tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except TemplateSyntaxError as error:
            problem = f"--chat-template has an error in line {error.lineno}: {error.message}"
            raise SetupError(problem) from error
        except Exception:
            return  # The template may take other conversations.


def _read(file: str) -> str:
    try:
        template = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Cannot read --chat-template {file}: {error}.") from error
    if not template.strip():
        raise SetupError(f"--chat-template {file} is empty.")
    return template
