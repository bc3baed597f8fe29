"""The route that parses the chat's Markdown, and its limits."""

import threading

import pytest

from baton.api.errors import ApiError
from baton.server import markdown_routes
from baton.server.markdown_routes import MAX_BYTES, parse

PATH = "/dashboard/markdown"


@pytest.mark.parametrize(
    "text",
    [
        "<script>f()</script>",
        "[a](javascript:f())",
        "[a](/flush_cache)",
        "![a](data:image/png;base64,AA)",
        "<file:///a>",
    ],
)
def test_html_and_links_that_are_not_http_stay_text(text):
    assert parse(text) == [{"tag": "p", "children": [text]}]


@pytest.mark.parametrize(
    "text",
    [">" * 100, "*" * 100 + "a" + "*" * 100, f"{'|a' * 200}\n{'|-' * 200}\n" + "a\n" * 200],
    ids=["quotes", "emphasis", "cells"],
)
def test_a_tree_that_is_too_deep_or_too_large_is_refused(text, monkeypatch):
    monkeypatch.setattr(markdown_routes, "MAX_CPU_S", 600)
    with pytest.raises(ApiError, match="too much markup"):
        parse(text)


def test_the_parser_stops_when_its_time_is_up(monkeypatch):
    monkeypatch.setattr(markdown_routes, "MAX_CPU_S", -1)
    with pytest.raises(ApiError, match="too much markup"):
        parse("a")


async def test_the_route_needs_a_key_bounds_its_body_and_parses_on_a_thread(servers, monkeypatch):
    gateway = await servers.gateway(api_key="key")
    monkeypatch.setattr(markdown_routes, "parse", lambda _: [threading.current_thread().name])
    assert await gateway.post(PATH, {"text": "a"}) == {"nodes": ["markdown_0"]}
    assert (await gateway.call("POST", PATH, {"text": 1}))[0] == 400
    assert (await gateway.call("POST", PATH, {"text": "a" * MAX_BYTES}))[0] == 413
    assert (await gateway.call("POST", PATH, {}, headers={"Authorization": ""}))[0] == 401
