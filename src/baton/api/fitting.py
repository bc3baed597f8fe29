"""Rewrites a conversation until a chat template shows all of it.

Templates refuse or silently drop what their authors did not foresee, and that depends on the whole
order of the messages. So each request is first rendered with a marker in place of each text. If a
marker is missing, rewrites are added, the mildest first, until all markers show. The rewrites that
were not needed for that are then taken out again.
"""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from baton.api.arguments import dump
from baton.api.markup.formats import ToolFormat
from baton.api.markup.spelling import fill, spell_calls, spell_example

Json = dict[str, Any]

_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"
_MARKER = "Zq7"
_NOTHING = " "  # Some templates refuse an empty message.


@dataclass(frozen=True)
class Chat:
    messages: list[Json]
    tools: list[Json]
    form: ToolFormat


Rewrite = Callable[[Chat], list[Json]]


def fit(chat: Chat, render: Callable[[Chat], str]) -> Chat:
    """If no rewrite helps, the chat stays as it is."""
    chat = replace(chat, messages=_follow_format(chat))
    marked, markers = _mark(chat)
    tried: list[tuple[Chat, bool]] = []

    def shows_all(rewrites: Collection[Rewrite]) -> bool:
        attempt = _apply(marked, rewrites)
        if (verdict := next((ok for other, ok in tried if other == attempt), None)) is None:
            try:
                shown = {part.partition("x")[0] for part in render(attempt).split(_MARKER)}
            except Exception:  # A template is a program, and may raise anything.
                shown = None
            tried.append((attempt, verdict := shown is not None and shown >= markers))
        return verdict

    lengths = range(len(_MILDEST_FIRST) + 1)
    chosen = next((_MILDEST_FIRST[:n] for n in lengths if shows_all(_MILDEST_FIRST[:n])), ())
    for rewrite in reversed(chosen[:-1]):
        if shows_all(fewer := tuple(other for other in chosen if other is not rewrite)):
            chosen = fewer
    return _apply(chat, chosen)


def _mark(chat: Chat) -> tuple[Chat, set[str]]:
    numbers = count()

    def marker() -> str:
        return f"{_MARKER}{next(numbers)}x"

    def mark_call(call: Json) -> Json:
        arguments = {"key": marker()} if call["function"]["arguments"] else {}
        return call | {"function": {"name": marker(), "arguments": arguments}}

    def mark(message: Json) -> Json:
        marked = message | ({"content": marker()} if message["content"].strip() else {})
        calls = list(map(mark_call, message.get("tool_calls", [])))
        return marked | ({"tool_calls": calls} if calls else {})

    tools = [tool | {"function": tool["function"] | {"name": marker()}} for tool in chat.tools]
    marked = Chat(list(map(mark, chat.messages)), tools, chat.form)
    return marked, set(map(str, range(next(numbers))))


def _apply(chat: Chat, rewrites: Collection[Rewrite]) -> Chat:
    for rewrite in sorted(rewrites, key=_IN_ORDER.index):
        tools = [] if rewrite is _list_tools_in_system else chat.tools
        chat = Chat(rewrite(chat), tools, chat.form)
    return chat


def _follow_format(chat: Chat) -> list[Json]:
    """Gives past calls the ids and the grouping with which the model was trained."""
    form, numbers = chat.form, count()
    ids: dict[str | None, str] = {}
    messages: list[Json] = []
    for message in chat.messages:
        calls = message.get("tool_calls", [])
        if form.id_length or form.id_form:
            for call in calls:
                ids[call.get("id")] = call["id"] = _make_id(form, call, next(numbers))
            if message["role"] == "tool":
                id = message.get("tool_call_id")
                message["tool_call_id"] = ids.get(id) or _make_id(form, {"id": id or ""}, 0)
        if calls and form.one_call_a_message:
            messages += [_without_calls(message)] * bool(message["content"])
            messages += [message | {"content": "", "tool_calls": [call]} for call in calls[:1]]
            messages += [_assistant("") | {"tool_calls": [call]} for call in calls[1:]]
        elif form.one_call_a_message and message["role"] == "tool":
            messages.insert(_place_of_result(messages, message), message)
        else:
            messages.append(message)
    return messages


def _make_id(form: ToolFormat, call: Json, index: int) -> str:
    id: str = call.get("id", "")
    if form.id_form:
        return (
            fill(form.id_form, index=index, name=call["function"]["name"])
            if "function" in call
            else id
        )
    if len(id) == form.id_length and id.isalnum():
        return id
    return hashlib.sha256(id.encode()).hexdigest()[: form.id_length]


def _place_of_result(messages: list[Json], result: Json) -> int:
    """Where a tool's result goes, for templates that pair each result with the call before it."""
    for index in range(len(messages), max(0, len(messages) - 256), -1):
        message = messages[index - 1]
        if calls := message.get("tool_calls"):
            if calls[0].get("id") == result.get("tool_call_id"):
                return index if result.get("tool_call_id") else len(messages)
        elif message["role"] != "tool":
            break
    return len(messages)


def _list_tools_in_system(chat: Chat) -> list[Json]:
    if not chat.tools:
        return chat.messages
    listed = "\n".join(dump(tool["function"]) for tool in chat.tools)
    text = _TOOL_INSTRUCTIONS.format(tools=listed, example=spell_example(chat.form))
    first, *others = chat.messages
    if first["role"] == "system":
        return [_joined(first, {"content": text}), *others]
    return [{"role": "system", "content": text}, *chat.messages]


def _spell_past_calls(chat: Chat) -> list[Json]:
    def spell(message: Json) -> Json:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = spell_calls(chat.form, [(own["name"], own["arguments"]) for own in functions])
        text = "\n".join(filter(None, [message["content"], calls]))
        return {"role": message["role"], "content": text}

    return [spell(message) if "tool_calls" in message else message for message in chat.messages]


def _part_text_from_calls(chat: Chat) -> list[Json]:
    parted = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"]:
            parted += [_without_calls(message), message | {"content": ""}]
        else:
            parted.append(message)
    return parted


def _give_results_as_user(chat: Chat) -> list[Json]:
    return _as_user(chat.messages, "tool", "<tool_response>\n{}\n</tool_response>")


def _join_first_systems(chat: Chat) -> list[Json]:
    length = _count_first_systems(chat.messages)
    return _join_neighbours(replace(chat, messages=chat.messages[:length])) + chat.messages[length:]


def _give_later_systems_as_user(chat: Chat) -> list[Json]:
    length = _count_first_systems(chat.messages)
    return chat.messages[:length] + _as_user(chat.messages[length:], "system")


def _give_systems_as_user(chat: Chat) -> list[Json]:
    return _as_user(chat.messages, "system")


def _answer_results(chat: Chat) -> list[Json]:
    """Puts an assistant's turn between a tool's result and a user's turn."""
    messages: list[Json] = []
    for message in chat.messages:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append(_assistant(_NOTHING))
        messages.append(message)
    return messages


def _begin_with_user(chat: Chat) -> list[Json]:
    messages, length = chat.messages, _count_first_systems(chat.messages)
    if length < len(messages) and messages[length]["role"] == "user":
        return messages
    return [*messages[:length], {"role": "user", "content": _NOTHING}, *messages[length:]]


def _join_neighbours(chat: Chat) -> list[Json]:
    messages: list[Json] = []
    for message in chat.messages:
        is_alike = messages and messages[-1]["role"] == message["role"] != "tool"
        if is_alike and "tool_calls" not in messages[-1] | message:
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages


def _give_all_as_user(chat: Chat) -> list[Json]:
    transcript = (f"{message['role']}: {message['content']}" for message in chat.messages)
    return [{"role": "user", "content": "\n\n".join(transcript)}]


def _as_user(messages: list[Json], role: str, form: str = "{}") -> list[Json]:
    """A message that changes its role joins the user's messages beside it."""
    fitted: list[Json] = []
    was_changed = False
    for message in messages:
        if is_changed := message["role"] == role:
            message = {"role": "user", "content": form.format(message["content"])}
        if (
            fitted
            and fitted[-1]["role"] == message["role"] == "user"
            and (is_changed or was_changed)
        ):
            message = _joined(fitted.pop(), message)
        fitted.append(message)
        was_changed = is_changed
    return fitted


def _count_first_systems(messages: list[Json]) -> int:
    return next((i for i, own in enumerate(messages) if own["role"] != "system"), len(messages))


def _joined(first: Json, second: Json) -> Json:
    return first | second | {"content": f"{first['content']}\n\n{second['content']}"}


def _without_calls(message: Json) -> Json:
    return {"role": message["role"], "content": message["content"]}


def _assistant(content: str) -> Json:
    return {"role": "assistant", "content": content}


_MILDEST_FIRST: tuple[Rewrite, ...] = (
    *(_join_first_systems, _give_later_systems_as_user, _join_neighbours, _part_text_from_calls),
    *(_answer_results, _begin_with_user, _list_tools_in_system, _spell_past_calls),
    *(_give_results_as_user, _give_systems_as_user, _give_all_as_user),
)
# A rewrite must come before those that deal with the messages that it makes.
_IN_ORDER: tuple[Rewrite, ...] = (
    *(_list_tools_in_system, _spell_past_calls, _part_text_from_calls, _give_results_as_user),
    *(_join_first_systems, _give_later_systems_as_user, _give_systems_as_user, _answer_results),
    *(_begin_with_user, _join_neighbours, _give_all_as_user),
)
