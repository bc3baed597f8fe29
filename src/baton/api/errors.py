"""Why a request was refused or failed. Each dialect encodes this in its own shape."""

from baton.core.protocol.messages import Outcome, Reason

CONTEXT_OVERFLOW = "context_length_exceeded"

_OUTCOMES = {
    Reason.ABORT: (499, "aborted"),
    Reason.CANCELLED: (499, "cancelled"),
    Reason.INVALID: (400, CONTEXT_OVERFLOW),
    Reason.OVERLOADED: (429, "queue_full"),
    Reason.UNAVAILABLE: (503, "unavailable"),
    Reason.DEADLINE: (504, "deadline_exceeded"),
    Reason.ERROR: (500, "generation_failed"),
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        would_recur: bool = False,
        cause: str | None = None,
    ) -> None:
        """`cause` is for the log. Give one if the message may quote the prompt."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.would_recur = would_recur
        self.cause = cause or message
        self.fields: dict[str, object] = {}  # further fields of the error's reply
        self.events: bytes | None = None  # If set, this stream is sent instead of an error status.

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> "ApiError":
        status, code = _OUTCOMES[outcome.reason]
        would_recur = outcome.would_recur or outcome.reason == Reason.ERROR
        return cls(status, outcome.message, code=code, would_recur=would_recur)

    @property
    def headers(self) -> dict[str, str]:
        """OpenAI's clients repeat a request twice after any 5xx, unless they are told not to."""
        if self.would_recur:
            return {"x-should-retry": "false"}
        return {"Retry-After": "1"} if self.status == 429 else {}
