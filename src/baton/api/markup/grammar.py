"""Builds the grammar of a whole reply: its reasoning, and then its answer or its tool calls.

llguidance's lexer takes the longest match and never goes back. Where one piece of text could be the
start of another, such as a separator and a tail, it is therefore joined with what follows it.
"""

import re
from collections.abc import Mapping

from baton.api import schemas
from baton.api.arguments import dump
from baton.api.errors import ApiError
from baton.api.markup.formats import Literals, ReasoningFormat, Tags, ToolFormat
from baton.api.markup.scanner import split_tags
from baton.api.markup.spelling import fill
from baton.api.schemas import Schema

MAX_GRAMMAR_BYTES = 256 << 10

_MAX_BUILT_BYTES = 16 * MAX_GRAMMAR_BYTES  # Most rules are built several times, and kept once.
_ANY_TEXT = "(?s:.*)"
_NO_BRACE_FIRST = r"\s*(?:[^\s{](?s:.*))?"
_SPACE = r"/\n{0,2}/"


class ReplyGrammar:
    """Each method returns an expression in Lark's syntax, and adds the rules that it needs."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}  # their names, by their definitions
        self._num_built_bytes = 0

    def finish(self, start: str) -> str:
        rules = (name + definition for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def thought(self, form: ReasoningFormat, *, is_open: bool) -> str:
        rest = f"{self._until(form.closer)} {self.text(form.after)}"
        rest += "" if form.after else _SPACE
        if is_open:
            return rest
        return f"({self.text(form.opener)} {rest})?"

    def answer(self, form: ReasoningFormat, grammar: str | None) -> str:
        """The answer after any reasoning. Without a grammar, it may be any text."""
        body = self._rule(f"%lark {{\n{grammar}\n}}") if grammar else f"/{_ANY_TEXT}/"
        return f"{self.text(form.answer)} {body}"

    def calls(
        self, form: ToolFormat, tools: Mapping[str, Schema], *, many: bool, after_text: bool
    ) -> str:
        """With `after_text`, any text may come before the calls, or in their place."""
        opener = split_tags(form.openers[0])[0]

        def call(before: str, num_passed: int = 0) -> str:
            options = [
                self._call(form, (before + head)[num_passed:], tools, many) for head in form.heads
            ]
            return self._rule(f"({' | '.join(options)}) {self.text(form.tail)}")

        # A separator that has a stop token ends the reply.
        has_more = many and not (form.stop_token and form.stop_token in form.separator)
        more = f"{call(form.separator)}*" if has_more else ""
        rest = f"{call(form.begin, len(opener))} {more} {self.text(form.end)}"
        text = _NO_BRACE_FIRST if form.may_be_bare else _ANY_TEXT
        options = [f"{self._until(opener, text) if after_text else self.text(opener)} {rest}"]
        if after_text:
            options.append(f"/{text}/")
        if form.may_be_bare:
            options.append(self._envelopes(form, tools, many))
        return f"({' | '.join(options)})"

    def text(self, text: str) -> str:
        """Exactly this text. A grammar can name a control token only by its id."""
        parts = filter(None, self._splitter.split(text))
        ids = self._control_tokens
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def _call(self, form: ToolFormat, head: str, tools: Mapping[str, Schema], many: bool) -> str:
        if "{name}" not in head:
            return f"{self.text(head)} {self._envelopes(form, tools, many)}"
        options = (
            " /[0-9A-Za-z]{1,9}/ ".join(
                self.text(fill(p, name=name)) for p in head.split("{index}")
            )
            + f" {self._arguments(form.arguments, schema)}"
            for name, schema in tools.items()
        )
        return " | ".join(options)

    def _envelopes(self, form: ToolFormat, tools: Mapping[str, Schema], many: bool) -> str:
        envelopes = (schemas.envelop(name, form.arguments_key, own) for name, own in tools.items())
        one = self._rule(" | ".join(map(self._json, envelopes)))
        if not form.is_listed:
            return one
        return f'"[" {one} (", " {one})* "]"' if many else f'"[" {one} "]"'

    def _arguments(self, form: Literals | Tags | None, schema: Schema) -> str:
        """Arguments come in the order of their schema.

        A schema that is not a plain object gets JSON.
        """
        if form is None or not schemas.has_only_properties(schema):
            return self._json(schema)
        separator = form.separator if isinstance(form, Literals) else ""
        # From the last argument to the first: what may follow an argument, and what may come first.
        rest = first = '""'
        for key in reversed(schema["properties"]):
            own, later = (self._member(form, before, key, schema) for before in ("", separator))
            if key in schema.get("required", ()):
                first, rest = f"{own} {rest}", f"{later} {rest}"
            else:
                first, rest = f"{own} {rest} | {first}", f"{later}? {rest}"
            first, rest = self._rule(first), self._rule(rest)
        if isinstance(form, Tags):
            return first
        return f"{self.text(form.open)} {first} {self.text(form.close)}"

    def _member(self, form: Literals | Tags, before: str, key: str, root: Schema) -> str:
        schema = schemas.property_of(root, key)
        if isinstance(form, Tags):
            start = finish = form.padding
            opening, closing, after = "", form.end, form.separator
        else:
            start = finish = after = ""
            opening = closing = form.quote or ""

        def head(is_string: bool) -> str:
            return before + fill(form.key, is_string=is_string, key=key) + start

        end = finish + form.end + after if isinstance(form, Tags) else ""
        if not (closing and (choices := schemas.find_text_choices(schema, root))):
            value = self._json(schemas.with_definitions(schema, root))
            return self._rule(f"{self.text(head(False))} {value} {self.text(end)}")
        options = []
        for choice in choices:
            if choice is None:
                options.append(f"{self.text(head(False))} {self.text('null' + end)}")
            elif choice is ...:
                value = f"{self.text(opening)} {self._until(closing)} {self.text(after)}"
                options.append(f"{self.text(head(True))} {value}")
            else:
                value = self.text(opening + choice + finish + closing + after)
                options.append(f"{self.text(head(True))} {value}")
        return self._rule(" | ".join(options))

    def _until(self, marker: str, text: str = _ANY_TEXT) -> str:
        """Text up to and including the marker, which the model may also spell in plain tokens."""
        spelled = self._rule(f"/{text}/ {literal(marker)}", "[lazy]")
        before, *rest = self._splitter.split(marker)
        if not rest:
            return spelled
        plain = self._rule(f"/{text}/ {literal(before)}", terminal=True)
        return f"({spelled} | {plain} {self.text(''.join(rest))})"

    def _json(self, schema: Schema) -> str:
        return self._rule(schemas.as_rule(schema))

    def _rule(self, body: str, options: str = "", *, terminal: bool = False) -> str:
        self._num_built_bytes += len(body)
        if self._num_built_bytes > _MAX_BUILT_BYTES:
            problem = f"tools: their grammar takes more than {MAX_GRAMMAR_BYTES:,} bytes."
            raise ApiError(400, problem, param="tools")
        name = f"{'T' if terminal else 'r'}{len(self._rules)}"
        return self._rules.setdefault(f"{options}: {body}", name)


def literal(text: str) -> str:
    return dump(text).replace("\x7f", "\\u007f")
