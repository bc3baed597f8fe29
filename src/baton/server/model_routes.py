"""The routes that describe the model, or count and convert its tokens."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from baton.api.body import Body, parse_body
from baton.api.conversation import Conversation
from baton.api.dialects.messages import Messages
from baton.api.errors import ApiError
from baton.api.served import ServedModel
from baton.core.router.router import Router
from baton.server.bodies import BodyReader
from baton.server.http import json_response


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: Any = None  # With these, the body is a Conversation as well.
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


class ModelRoutes:
    def __init__(self, router: Router, model: ServedModel, reader: BodyReader) -> None:
        self._streams = router.streams
        self._model = model
        self._reader = reader

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self.list_models),
            web.get("/v1/models/{name:.+}", self.get_model),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.post("/v1/messages/count_tokens", self.count_tokens),
        ]

    async def list_models(self, request: web.Request) -> web.Response:
        names = [*self._model.names, *self._model.adapters.by_name]
        return json_response({"object": "list", "data": list(map(self._card, names))})

    async def get_model(self, request: web.Request) -> web.Response:
        self._model.adapters.find(name := request.match_info["name"])
        return json_response(self._card(name))

    async def count_tokens(self, request: web.Request) -> web.Response:
        count = partial(Messages.count_tokens, model=self._model)
        return json_response(await self._read(request, count))

    async def tokenize(self, request: web.Request) -> web.Response:
        answer = await self._read(request, self._tokenize)
        return json_response(answer | {"max_model_len": self._streams.max_model_len})

    async def detokenize(self, request: web.Request) -> web.Response:
        return json_response(await self._read(request, self._detokenize))

    async def _read(
        self, request: web.Request, work: Callable[[bytes], dict[str, Any]]
    ) -> dict[str, Any]:
        async with self._reader.request_timeout():
            return await self._reader.read(request, work)

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._model.created,
            "owned_by": "baton",
            "parent": None if name in self._model.names else self._model.name,
            "max_model_len": self._streams.max_model_len,
        }

    def _tokenize(self, raw: bytes) -> dict[str, Any]:
        body, model = parse_body(raw, TokenizeBody), self._model
        model.adapters.find(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "Give either prompt or messages.", param="prompt")
        if body.prompt is not None:
            tokens = model.encode(body.prompt, "prompt", body.add_special_tokens is not False)
        else:
            tokens = model.encode_chat(parse_body(raw, Conversation), body.add_special_tokens)
        strings = model.tokenizer.pretrained.convert_ids_to_tokens
        return {
            "count": len(tokens),
            "tokens": tokens,
            "token_strs": strings(tokens) if body.return_token_strs else None,
        }

    def _detokenize(self, raw: bytes) -> dict[str, Any]:
        body = parse_body(raw, DetokenizeBody)
        self._model.adapters.find(body.model)
        self._model.check_ids(body.tokens, "tokens")
        return {"prompt": self._model.tokenizer.decode(body.tokens)}
