"""Reads server-sent events with their ids, as a client that can reconnect does."""

import json
from typing import NamedTuple


class Event(NamedTuple):
    id: str | None
    data: dict


async def read_events(response):
    """Yields whole events only, and stops at [DONE]."""
    fields = {}
    async for line in response.content:
        name, _, value = line.decode().removesuffix("\n").partition(": ")
        if line != b"\n":
            fields[name] = value
        elif fields.get("data") == "[DONE]":
            return
        elif "data" in fields:
            yield Event(fields.get("id"), json.loads(fields["data"]))
            fields = {}


async def fetch_events(client, path, body, after=None, **headers):
    """The status, and all the events or else the error."""
    headers |= {"Last-Event-ID": after} if after else {}
    async with client.http.post(path, json=body | {"stream": True}, headers=headers) as response:
        if response.status != 200:
            return response.status, (await response.json())["error"]
        return 200, [event async for event in read_events(response)]
