"""vLLM's routes for loading and unloading LoRA adapters."""

import asyncio
from typing import Annotated

from aiohttp import web
from pydantic import Field

from baton.api.adapters import Adapters
from baton.api.body import Body
from baton.server.bodies import BodyReader


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class AdapterRoutes:
    def __init__(self, adapters: Adapters, reader: BodyReader) -> None:
        self._reader = reader
        self._adapters = adapters

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/load_lora_adapter", self.load),
            web.post("/v1/unload_lora_adapter", self.unload),
        ]

    async def load(self, request: web.Request) -> web.Response:
        body = await self._reader.parse(request, LoadBody)
        name, load = body.lora_name, self._adapters.load
        await asyncio.to_thread(load, name, body.lora_path, replaces=body.load_inplace)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request: web.Request) -> web.Response:
        name = (await self._reader.parse(request, UnloadBody)).lora_name
        self._adapters.unload(name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")
