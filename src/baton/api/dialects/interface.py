"""A dialect is one API's wire format. No other code knows which API a client has called."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Generic, TypeVar

from baton.api.errors import ApiError
from baton.api.output import Delta, Usage
from baton.api.params import GenerationParams
from baton.api.prepared import PreparedRequest
from baton.api.served import ServedModel
from baton.core.protocol.messages import Labels
from baton.model.tokenizer import Tokenizer

Json = dict[str, Any]  # It may hold the lazy arrays of `json_pieces`.
BodyT = TypeVar("BodyT")


@dataclass(frozen=True)
class Caller:
    """What is known of a request apart from its body."""

    client_id: str | None = None
    max_model_len: int | None = None  # the smallest among the workers
    traceparent: str | None = None
    # Every random value in a reply derives from this key, so that a replay can repeat it.
    key: bytes = field(default_factory=secrets.token_bytes)

    def label(self, prefix: str) -> Labels:
        return Labels(prefix + self._draw(b"id", 16).hex(), self.client_id, self.traceparent)

    def fit(self, params: GenerationParams) -> GenerationParams:
        """Draws a missing seed, and turns a `truncate_prompt_tokens` of -1 into a length."""
        update: dict[str, int | None] = {}
        if params.seed in (None, -1):
            update["seed"] = int.from_bytes(self._draw(b"seed", 8)) >> 1
        if params.truncate_prompt_tokens == -1:
            room = self.max_model_len and max(1, self.max_model_len - (params.max_tokens or 1))
            update["truncate_prompt_tokens"] = room
        return params.model_copy(update=update)

    def _draw(self, purpose: bytes, num_bytes: int) -> bytes:
        return blake2b(purpose, digest_size=num_bytes, key=self.key).digest()


@dataclass
class Dialect(ABC, Generic[BodyT]):
    """The class parses requests. An instance encodes the reply to one request."""

    body: BodyT
    prepared: PreparedRequest
    tokenizer: Tokenizer
    usage: Callable[[], Usage]  # of the output so far
    version: Callable[[], str | None] = lambda: None  # the name of the weights, once it is known

    @staticmethod
    @abstractmethod
    def parse(raw: bytes, model: ServedModel, caller: Caller) -> tuple[BodyT, PreparedRequest]:
        """Validates and tokenizes a request, so it must run off the event loop."""

    @staticmethod
    @abstractmethod
    def encode_error(error: ApiError) -> Json:
        """The body of a reply with an error status."""

    def refusal(self, error: ApiError) -> ApiError:
        """The error to raise if the request fails before anything has been sent."""
        return error

    @abstractmethod
    def encode_whole(self, choices: list[Delta]) -> Json:
        """The body of a reply that is not streamed."""

    def encode_start(self) -> Iterator[bytes]:
        """The server-sent events that open a stream."""
        return iter(())

    @abstractmethod
    def encode_events(self, delta: Delta) -> Iterator[bytes]:
        """The server-sent events for one step's output of one choice."""

    @abstractmethod
    def encode_end(self, error: ApiError | None) -> Iterator[bytes]:
        """The server-sent events that close a stream, which has finished or failed."""
