"""What a runner knows of the request in a seat."""

from dataclasses import dataclass

from baton.core.protocol.step import FAILURES, History, Sampling, Token


@dataclass(eq=False)
class Sequence:
    """It has its own tokens, since it runs ahead of the engine by the steps in flight.

    Steering and drafters key what they remember by this object, so all of that goes with it.
    """

    history: History
    sampling: Sampling
    tokens: list[int]
    has_ended: bool = False

    def extend(self, tokens: tuple[Token, ...]) -> None:
        self.tokens += [token.id for token in tokens]
        self.has_ended = tokens[-1].id in self.history.stop_ids or tokens[-1].id in FAILURES
