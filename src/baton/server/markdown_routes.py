"""Parses the Markdown of the dashboard's chat into a tree, from which the page builds elements.

No HTML is made here or parsed there, so HTML in a reply stays text. The parser shares the GIL with
every stream of the gateway, so it has one thread and a limit on each text's size and time. The page
shows a text that is refused as it is.
"""

import asyncio
import re
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from baton.api.body import Body, parse_body
from baton.api.errors import ApiError
from baton.api.lane import Lane
from baton.server.http import json_response

MAX_BYTES = 64 << 10
MAX_CPU_S = 0.5
MAX_DEPTH = 16
MAX_TOKENS = 20_000

_MAX_PENDING = 8
_UPLOAD_S = 10.0
_TOO_MUCH = "The text has too much markup."

Node = str | dict[str, Any]


class MarkdownBody(Body):
    text: str


class MarkdownRoutes:
    def __init__(self) -> None:
        self._lane = Lane("markdown", 1, _MAX_PENDING)

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.post("/dashboard/markdown", self.markdown)]

    async def markdown(self, request: web.Request) -> web.Response:
        try:
            async with asyncio.timeout(_UPLOAD_S):
                raw = await request.clone(client_max_size=MAX_BYTES).read()
        except (TimeoutError, web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, "The body did not arrive whole.") from error
        nodes = await self._lane.run(lambda: parse(parse_body(raw, MarkdownBody).text))
        return json_response({"nodes": nodes})


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # The parser drops what lies deeper than `maxNesting`, so `parse` refuses such a text first.
        super().__init__("js-default", {"html": False, "maxNesting": 2 * MAX_DEPTH})
        self.disable("reference")  # Each use of a reference would repeat its URL in the answer.
        # With `alt`, the parser also tries this rule at each row of a table.
        self.block.ruler.before("table", "limits", _check_limits, {"alt": ["blockquote"]})
        self.inline.ruler.before("text", "limits", _check_limits)

    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"https?://", url, re.IGNORECASE))


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. The parser tries it first at each position."""
    if time.thread_time() > state.env["deadline"] or len(state.tokens) > MAX_TOKENS:
        raise ApiError(400, _TOO_MUCH)
    return False


_PARSER = _Parser()


def parse(text: str) -> list[Node]:
    """A node is a string, or has a `tag`, `children` and perhaps `href`, `start` or `style`."""
    tokens = _PARSER.parse(text, {"deadline": time.thread_time() + MAX_CPU_S})
    path: list[list[Node]] = [[]]  # the children of each element that is open
    for count, token in enumerate(_flatten(tokens)):
        if len(path) > MAX_DEPTH or count > MAX_TOKENS:
            raise ApiError(400, _TOO_MUCH)
        if token.nesting > 0:
            children: list[Node] = []
            path[-1].append({"tag": token.tag, "children": children, **token.attrs})
            path.append(children)
        elif token.nesting < 0:
            path.pop()
        else:
            path[-1].append(_leaf(token))
    return path[0]


def _flatten(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        if token.type == "inline":
            yield from token.children or []
        elif not token.hidden:  # The paragraphs of a tight list are hidden.
            yield token


def _leaf(token: Token) -> Node:
    match token.type:
        case "fence" | "code_block":
            return {"tag": "pre", "children": [token.content]}
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "softbreak" | "hardbreak" | "hr":
            return {"tag": token.tag, "children": []}
        # An image becomes a link, since loading it would leak whatever the model put into the URL.
        case "image":
            url = token.attrs["src"]
            return {"tag": "a", "children": [token.content or url], "href": url}
        case _:
            return token.content
