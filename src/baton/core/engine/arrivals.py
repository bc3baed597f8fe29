"""Makes a `Request` of each of the two messages that bring a worker work."""

from typing import Never

from baton.core.engine.request import Request
from baton.core.protocol.context import Context
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Fetch, Submit


def read_submit(link: str, submit: Submit, limits: Limits, context: Context[Never]) -> Request:
    generation = submit.generation
    assert generation.max_tokens is not None, "the router settles max_tokens"
    tokens = generation.prompt + submit.output
    # Prompt logprobs need every row computed here, so neither a cache nor a peer can help.
    owes_logprobs = generation.wants_prompt_logprobs and not submit.output
    return Request(
        link=link,
        id=submit.id,
        labels=generation.labels,
        tokens=tokens,
        num_prompt_tokens=len(generation.prompt),
        max_length=len(generation.prompt) + generation.max_tokens,
        salt=generation.salt,
        system_length=generation.system_length,
        order_key=(
            generation.priority,
            context.now - submit.age_s,
            context.mint_id(),
        ),
        may_hand_off=bool(submit.peers)
        and not owes_logprobs
        and len(tokens) > limits.min_remote_tokens,
        sampling=generation.sampling,
        stop_ids=generation.stop_ids,
        adapter=generation.adapter,
        room=generation.room,
        prompt_logprobs=[] if owes_logprobs else None,
        peers=submit.peers,
        is_long=limits.is_long(len(tokens)),
    )


def read_fetch(link: str, fetch: Fetch, limits: Limits, context: Context[Never]) -> Request:
    length = len(fetch.tokens)
    windows = limits.window_starts(length, fetch.block_size)
    return Request(
        link=link,
        id=fetch.id,
        labels=fetch.labels,
        tokens=fetch.tokens,
        num_prompt_tokens=length,
        max_length=length,
        salt=fetch.salt,
        system_length=fetch.system_length,
        order_key=(fetch.priority, context.now - fetch.age_s, context.mint_id()),
        may_hand_off=True,
        adapter=fetch.adapter,
        room=fetch.room,
        is_long=fetch.is_long,
        next_token=fetch.next_token,
        num_offered=fetch.start,
        wanted_from=tuple([max(fetch.start, start) for start in windows]),
    )
