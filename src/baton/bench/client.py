"""Sends one streamed request to an OpenAI-compatible server, and times what comes back."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from baton.bench.results import Sample
from baton.errors import SetupError

Json = dict[str, Any]

_GET_TIMEOUT_S = 30
_MAX_LINE = 1 << 24
_MAX_ERROR_BODY = 1 << 16


class _Choice(Struct):
    text: str | None = None
    delta: Json | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class ModelCard(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: list[ModelCard]


class _RequestError(Exception):
    pass


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def parse_base_url(text: str) -> str:
    """The API's base URL. It ends in /v1, whether or not `text` does."""
    with contextlib.suppress(ValueError):
        url = URL(text.strip() if "//" in text else f"http://{text.strip()}")
        if url.user or url.password:
            raise SetupError("The URL may not hold a password. Pass --api-key.")
        has_host = url.host and not url.host.isdigit()  # A port alone would pass for an address.
        if url.scheme in ("http", "https") and has_host and not (url.query or url.fragment):
            base = str(url).rstrip("/").removesuffix("/completions").removesuffix("/chat")
            return f"{base.removesuffix('/v1')}/v1"
    raise SetupError(f"{text!r} is not an address like http://HOST:PORT.")


class Client:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url = url
        self._session = session

    async def find_model(self, name: str | None) -> ModelCard:
        """The model to measure. If `name` is given, the server need not list its models."""
        route, cards = f"{self.url}/models", list[ModelCard]()
        async with self._get(route) as reply:
            if reply.status in (401, 403):
                raise SetupError(f"{route}: {await _refusal(reply)} Check --api-key.")
            problem = "it lists no model." if reply.status == 200 else await _refusal(reply)
            with contextlib.suppress(msgspec.DecodeError, ValueError):
                cards = msgspec.json.decode(await reply.read(), type=_Models).data
        if name:
            return next((card for card in cards if card.id == name), ModelCard(name))
        if not cards:
            raise SetupError(f"{route}: {problem} Check the URL, or pass --model.")
        return cards[0]

    async def get(self, path: str) -> bytes:
        """Fetches a route outside /v1, such as /state."""
        route = self.url.removesuffix("/v1") + path
        async with self._get(route) as reply:
            if reply.status != 200:
                hint = " Check --api-key." * (reply.status in (401, 403))
                raise SetupError(f"{route}: {await _refusal(reply)}{hint}")
            return await reply.read()

    async def send(self, body: Json, sample: Sample) -> None:
        """Fills in `sample`, with an error unless the reply came whole."""
        route = "chat/completions" if "messages" in body else "completions"
        data = msgspec.json.encode(body)
        stream = _Stream(sample)
        try:
            async with self._session.post(
                f"{self.url}/{route}", data=data, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    raise _RequestError(await _refusal(reply))
                async for piece in reply.content.iter_any():
                    stream.feed(piece)
            stream.close()
        except _RequestError as error:
            sample.error = str(error)
        except (aiohttp.ClientError, OSError) as error:
            sample.error = _describe(error)

    @contextlib.asynccontextmanager
    async def _get(self, route: str) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(_GET_TIMEOUT_S)
        try:
            async with self._session.get(route, timeout=timeout, allow_redirects=False) as reply:
                yield reply
        except (aiohttp.ClientError, OSError) as error:
            raise SetupError(f"Cannot reach {self.url}: {_describe(error)}") from error


@contextlib.asynccontextmanager
async def connect(url: str, api_key: str | None, timeout_s: float | None) -> AsyncIterator[Client]:
    headers = {"Content-Type": "application/json"}
    if api_key := (api_key or "").strip():
        if not api_key.isprintable():
            raise SetupError("--api-key holds a character that a header cannot carry.")
        headers["Authorization"] = f"Bearer {api_key}"
    # No keep-alive: a request would fail if the server closed its connection just as it was reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(timeout_s)
    async with aiohttp.ClientSession(headers=headers, connector=connector, timeout=timeout) as http:
        yield Client(url, http)


class _Stream:
    """Reads server-sent events into a sample."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._rest = b""
        self._has_ended = False
        self._empty_end_ms: float | None = None
        self._now_ms = 0.0
        self._sent = time.perf_counter()

    def feed(self, piece: bytes) -> None:
        self._now_ms = round(1000 * (time.perf_counter() - self._sent), 3)
        *lines, self._rest = (self._rest + piece).split(b"\n")
        if len(self._rest) > _MAX_LINE:
            raise _RequestError("The reply is not a stream of events.")
        for line in lines:
            if line:
                self._read_line(line)

    def close(self) -> None:
        self._read_line(self._rest)
        sample, times = self._sample, self._sample.chunks_ms
        # A last chunk without text is a silent token on some servers, and only a notice on others.
        if self._empty_end_ms is not None and len(times) < max(1, sample.output_tokens):
            times.append(self._empty_end_ms)
        if not times:
            raise _RequestError("The reply is not a stream of tokens.")
        if not self._has_ended:
            raise _RequestError("The stream stopped before its end.")
        if not sample.has_usage:
            sample.output_tokens = len(times)

    def _read_line(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        if field == b"error":  # llama.cpp's older servers
            raise _RequestError(f"Error in the stream: {_message(value)}")
        if field != b"data" or not (value := value.strip()):
            return
        if value == b"[DONE]":
            self._has_ended = True
            return
        try:
            chunk = _decode_chunk(value)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise _RequestError(f"A chunk is not OpenAI's JSON: {error}.") from error
        if chunk.error:
            raise _RequestError(f"Error in the stream: {_message(value)}")
        if chunk.choices:
            self._read_choice(chunk.choices[0])
        if (usage := chunk.usage) and usage.completion_tokens is not None:
            sample = self._sample
            sample.has_usage, sample.output_tokens = True, usage.completion_tokens
            sample.prompt_tokens = usage.prompt_tokens or sample.prompt_tokens
            if usage.prompt_tokens_details:
                sample.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _read_choice(self, choice: _Choice) -> None:
        if choice.finish_reason in ("abort", "error"):
            raise _RequestError(f"The server ended the stream with {choice.finish_reason!r}.")
        delta = choice.delta or {}
        has_text = choice.text or any(value for name, value in delta.items() if name != "role")
        if choice.finish_reason:
            self._has_ended = True
        # A token can lack text, as half a character does. A chat's opening chunk is not a token.
        if has_text or not (choice.finish_reason or delta.get("role")):
            self._sample.chunks_ms.append(self._now_ms)
        elif choice.finish_reason:
            self._empty_end_ms = self._now_ms


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    body = b""
    while len(body) < _MAX_ERROR_BODY and (piece := await reply.content.readany()):
        body += piece
    return f"HTTP {reply.status}: {_message(body) if body.strip() else f'{reply.reason}.'}"


def _message(body: bytes) -> str:
    """An error's own words, as one short and printable sentence."""
    found: Any = body.decode(errors="replace")
    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
        found = msgspec.json.decode(body)
    for name in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(name) or found
    text = "".join(char if char.isprintable() else " " for char in str(found)[:300])
    return f"{' '.join(text.split()).rstrip('.')}."


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "It timed out."
    if isinstance(error, aiohttp.ClientPayloadError):
        return "The connection broke during the reply."
    if isinstance(error, aiohttp.ClientConnectorError):
        is_refused = isinstance(error.os_error, ConnectionRefusedError)
        return "The connection was refused." if is_refused else _message(str(error).encode())
    return _message((str(error) or type(error).__name__).encode())
