"""The HTTP APIs that generate text. A new API is one `Dialect` and one row in this table."""

from typing import Any

from baton.api.dialects.chat import ChatCompletions
from baton.api.dialects.completions import Completions
from baton.api.dialects.interface import Dialect

DIALECTS: dict[str, type[Dialect[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
}
