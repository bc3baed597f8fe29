"""Which markup the output of one request may have."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from baton.api.markup.formats import REASONING_FORMATS, ReasoningFormat, ToolFormat
from baton.api.schemas import Schema


@dataclass(frozen=True)
class ParserConfig:
    reasoning: ReasoningFormat = REASONING_FORMATS["qwen3"]
    may_think: bool = False
    is_thinking: bool = False  # True if the prompt has opened the reasoning
    shows_thought: bool = True
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # their parameters, by name
    is_enforced: bool = False  # True if a grammar holds the calls to those schemas
    many_calls: bool = True
    id_length: int | None = None  # of call ids, if the chat template requires one length

    @property
    def markers(self) -> tuple[str, ...]:
        """The markers to parse. Their special tokens must not be skipped in the text."""
        thought = self.reasoning.markers if self.may_think else ()
        calls = self.tool_format.markers if self.tool_format else ()
        return (*thought, *self.reasoning.framing, *calls)
