"""An OpenAI-compatible server that says what a test tells it to."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

DONE = b"data: [DONE]\n\n"


def event(record):
    return f"data: {json.dumps(record)}\n\n".encode()


def text(value, finish_reason=None):
    return event({"choices": [{"text": value, "finish_reason": finish_reason}]})


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def usage(num_tokens):
    return event({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": num_tokens}})


async def full_reply(body):
    for _ in range(body["max_tokens"] - 1):
        yield text("a")
    yield text("a", "length") + usage(body["max_tokens"]) + DONE


class Mock:
    """`reply` yields a stream's bytes, or one `web.Response` in its place."""

    def __init__(self):
        self.url = None
        self.reply = full_reply
        self.key = None
        self.requests = []
        self.num_in_flight = 0

    @property
    def bodies(self):
        return [body for _, body in self.requests]

    async def models(self, request):
        if request.headers.get("Authorization") != (self.key and f"Bearer {self.key}"):
            return web.json_response({"error": {"message": "Wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "mock", "max_model_len": 2048}]})

    async def complete(self, request):
        body = await request.json()
        self.requests.append((request.path, body))
        self.num_in_flight += 1
        try:
            response = web.StreamResponse()
            async for piece in self.reply(body):
                if isinstance(piece, web.Response):
                    return piece
                await response.prepare(request)
                await response.write(piece)
                await asyncio.sleep(0)
            return response
        finally:
            self.num_in_flight -= 1


@asynccontextmanager
async def open_mock():
    mock, app = Mock(), web.Application()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/v1/completions", mock.complete)
    app.router.add_post("/v1/chat/completions", mock.complete)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield mock
    finally:
        await runner.cleanup()
