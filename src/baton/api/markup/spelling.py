"""Writes tool calls as a model would, for a chat template that cannot."""

from typing import Any

from baton.api.arguments import dump
from baton.api.markup.formats import Literals, Tags, ToolFormat

Call = tuple[str, dict[str, Any]]  # a name and its arguments


def spell_calls(form: ToolFormat, calls: list[Call]) -> str:
    head = form.heads[0]
    if "{name}" in head:
        spelled = [
            fill(head, name=name, index=index) + _spell_arguments(form.arguments, arguments)
            for index, (name, arguments) in enumerate(calls)
        ]
    else:
        envelopes = [{"name": name, form.arguments_key: arguments} for name, arguments in calls]
        spelled = [head + dump(own) for own in ([envelopes] if form.is_listed else envelopes)]
    return form.begin + form.separator.join(call + form.tail for call in spelled) + form.end


def spell_example(form: ToolFormat) -> str:
    text = spell_calls(form, [("NAME", {"KEY": "VALUE"})])
    return text.replace(': "NAME"', ": NAME").replace('{"KEY": "VALUE"}', "ARGUMENTS")


def fill(marker: str, **fields: object) -> str:
    """Unlike `str.format`, this leaves other braces alone."""
    for name, value in fields.items():
        marker = marker.replace(
            f"{{{name}}}", dump(value) if isinstance(value, bool) else str(value)
        )
    return marker


def _spell_arguments(form: Literals | Tags | None, arguments: dict[str, Any]) -> str:
    if form is None:
        return dump(arguments)
    if isinstance(form, Tags):
        return "".join(_spell_tagged(form, key, value) for key, value in arguments.items())
    members = (
        fill(form.key, key=key)
        + (
            form.quote + value + form.quote
            if form.quote and isinstance(value, str)
            else dump(value)
        )
        for key, value in arguments.items()
    )
    return form.open + form.separator.join(members) + form.close


def _spell_tagged(tags: Tags, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    text = tags.padding + (value if is_string else dump(value)) + tags.padding
    return fill(tags.key, is_string=is_string, key=key) + text + tags.end + tags.separator
