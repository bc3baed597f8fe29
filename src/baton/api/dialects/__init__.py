"""The HTTP APIs that generate text. A new API is one `Dialect` and one row in this table."""

from typing import Any

from baton.api.dialects.chat import ChatCompletions
from baton.api.dialects.completions import Completions
from baton.api.dialects.interface import Dialect
from baton.api.dialects.messages import Messages
from baton.api.dialects.responses import Responses

DIALECTS: dict[str, type[Dialect[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
