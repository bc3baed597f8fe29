"""The ways to refuse or cut short a request, in the same words on a gateway and on a worker."""

from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Failure


def refuse_oversize(
    num_prompt_tokens: int, max_tokens: int | None, max_model_len: int, pool_tokens: int
) -> Outcome | None:
    for name, limit in (("max_model_len", max_model_len), ("the KV pool's size", pool_tokens)):
        if num_prompt_tokens + (1 if max_tokens is None else max_tokens) <= limit:
            continue
        excess = (
            "leaves no room for output within"
            if max_tokens is None
            else f"plus max_tokens ({max_tokens:,}) exceeds"
        )
        message = f"The prompt ({num_prompt_tokens:,} tokens) {excess} {name} ({limit:,})."
        return Outcome(Reason.INVALID, f"{describe_context(limit)} {message}")
    return None


def describe_context(num_tokens: int) -> str:
    """LiteLLM detects an overflow by the first words; LangChain and Claude Code by the last."""
    return f"This model's maximum context length is {num_tokens} tokens, so the prompt is too long."


def queue_full(max_queued_requests: int) -> Outcome:
    message = f"The queue is full ({max_queued_requests:,} requests). Try again shortly."
    return Outcome(Reason.OVERLOADED, message)


def queue_timeout(waited_s: float) -> Outcome:
    message = f"The request was not admitted within the queue timeout ({waited_s:g} s)."
    return Outcome(Reason.DEADLINE, message)


def request_timeout(timeout_s: float) -> Outcome:
    message = f"The request did not finish within the request timeout ({timeout_s:g} s)."
    return Outcome(Reason.DEADLINE, message, would_recur=True)


ABORTED = Outcome(Reason.ABORT, "An operator aborted the request.")
ADAPTER_FAILED = Outcome(
    Reason.ERROR, "The worker cannot load the adapter, or its files have changed; see its log."
)
SHUTTING_DOWN = Outcome(Reason.UNAVAILABLE, "The server is shutting down.")
FAILURES = {
    Failure.NOT_FINITE: Outcome(
        Reason.ERROR, "The model's logits were not finite; a wider --kv-cache-dtype may help."
    ),
    Failure.GRAMMAR: Outcome(
        Reason.ERROR, "The grammar became too complex to follow, or allows no next token."
    ),
}
