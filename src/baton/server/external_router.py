"""Serves vllm-router and sglang-router, which take the gateway's place.

Such a router sends each request twice: to a prefill worker (the prefill leg) and to a decode worker
(the decode leg). The prefill leg only warms that worker's prefix cache. The decode leg then fetches
the KV from that worker by the usual handoff. No memory is reserved between the legs, so none leaks
if the second never comes.

The decode leg learns the prefill worker's address from a signed ticket that vllm-router copies from
the prefill leg's reply, or from sglang-router's bootstrap host and port.
"""

import dataclasses
import hmac
import logging
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton.api.prepared import PreparedRequest
from baton.core.protocol.step import Sampling
from baton.core.router.policy import LocalPolicy
from baton.core.router.router import Router

log = logging.getLogger(__name__)


class Ticket(Struct, frozen=True, array_like=True):
    url: str
    num_cached: int


class ExternalRouter:
    """Acts on a request's `RouterHints`. Only workers do so; a gateway ignores the hints."""

    def __init__(self, router: Router, secret: str | None) -> None:
        self._router = router
        self._own_url = router.policy.url if isinstance(router.policy, LocalPolicy) else None
        self._secret = secret
        self._has_warned = False

    def adapt(self, prepared: PreparedRequest) -> PreparedRequest:
        if self._own_url is None:
            return prepared
        hints = prepared.router_hints
        room = hints.bootstrap_room
        is_prefill = self._router.workers[self._own_url].role == "prefill"
        if hints.do_remote_decode or (room and is_prefill):
            return _prefill_leg(prepared, room)
        if ticket := self._read_ticket(prepared):
            prepared = _with_peer(prepared, ticket.url, None)
            return dataclasses.replace(prepared, max_cached_tokens=ticket.num_cached)
        if room:
            peer = self._find_given(hints.bootstrap_host, hints.bootstrap_port)
            return _with_peer(prepared, peer, room)
        return prepared

    def extras(
        self, prepared: PreparedRequest, url: Callable[[], str], num_cached: int
    ) -> dict[str, Any]:
        """The fields to add to a prefill leg's reply, which vllm-router passes on to decode."""
        if self._own_url is None or not prepared.router_hints.do_remote_decode:
            return {}
        content = msgspec.json.encode(Ticket(url(), num_cached)).decode()
        params = {"do_remote_prefill": True, "do_remote_decode": False}
        return {"kv_transfer_params": params | {"baton_ticket": self._sign(content) + content}}

    def _sign(self, content: str) -> str:
        key = (self._secret or "").encode()
        return hmac.digest(key, b"ticket" + content.encode(), "sha256").hex()

    def _read_ticket(self, prepared: PreparedRequest) -> Ticket | None:
        """Without a cluster secret anyone can sign, so a ticket must then name a --prefill URL."""
        if not (text := prepared.router_hints.ticket):
            return None
        signature, content = text[:64], text[64:]
        try:
            if hmac.compare_digest(signature.encode(), self._sign(content).encode()):
                ticket = msgspec.json.decode(content, type=Ticket)
                if self._secret or ticket.url in self._given:
                    return ticket
        except msgspec.DecodeError:
            pass
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "A request's ticket for a prefill worker was ignored. Give all workers the same "
                "--cluster-secret, or name the prefill workers with --prefill."
            )
        return None

    @property
    def _given(self) -> list[str]:
        return [url for url in self._router.workers if url != self._own_url]

    def _find_given(self, host: Any, port: Any) -> str | None:
        """The --prefill URL at this host and port. If there is none, our own router chooses."""
        on_host = [url for url in self._given if urlsplit(url).hostname == host]
        if len(on_host) > 1:
            on_host = [url for url in on_host if urlsplit(url).port == port]
        return on_host[0] if on_host else None


def _prefill_leg(prepared: PreparedRequest, room: str | None) -> PreparedRequest:
    """Cuts the request down to one choice of one token for each prompt, to fill the cache.

    A request for the prompt's logprobs gets max_tokens=0, as decode computes that prompt itself.
    """
    generations = [
        replace(
            generation,
            max_tokens=0 if generation.max_tokens == 0 or generation.wants_prompt_logprobs else 1,
            sampling=Sampling(),
            wants_prompt_logprobs=False,
            room=room and f"{room}.{index}",
        )
        for index, generation in enumerate(prepared.generations[:: prepared.n])
    ]
    return dataclasses.replace(prepared, n=1, generations=generations, echoes=())


def _with_peer(prepared: PreparedRequest, peer: str | None, room: str | None) -> PreparedRequest:
    generations = [
        replace(generation, peer=peer, room=room and f"{room}.{index // prepared.n}")
        for index, generation in enumerate(prepared.generations)
    ]
    return dataclasses.replace(prepared, generations=generations)
