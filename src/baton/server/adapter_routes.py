"""vLLM's routes for loading and unloading LoRA adapters."""

import asyncio
from typing import Annotated

from aiohttp import web
from pydantic import Field

from baton.api.adapters import Adapters, refuse_taken
from baton.api.body import Body
from baton.api.errors import ApiError
from baton.core.protocol.events import SetAdapter
from baton.core.protocol.facts import NamedAdapter
from baton.server.bodies import BodyReader
from baton.server.router_shell import RouterShell


class UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class AdapterRoutes:
    """Repeating a call that another gateway has made succeeds, so a script may call them all."""

    def __init__(self, shell: RouterShell, adapters: Adapters, reader: BodyReader) -> None:
        self._shell = shell
        self._replica = shell.router.replica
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
        name = body.lora_name
        adapter = await asyncio.to_thread(self._adapters.read, name, body.lora_path)
        named, present = NamedAdapter(name, adapter), self._adapters.by_name.get(name)
        is_repeat = present == adapter and self._replica.is_from_elsewhere(named)
        if present and not (body.load_inplace or is_repeat):
            raise refuse_taken(name)
        await self._set(named)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request: web.Request) -> web.Response:
        name = (await self._reader.parse(request, UnloadBody)).lora_name
        named = NamedAdapter(name, None)
        if name not in self._adapters.by_name and not self._replica.is_from_elsewhere(named):
            raise ApiError(404, f"There is no adapter {name!r}.", param="lora_name")
        await self._set(named)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _set(self, named: NamedAdapter) -> None:
        self._shell.driver.feed(SetAdapter(named))
        await self._shell.spread()
