"""Turns a request's parameters, and the model's defaults for them, into a `Sampling`."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from baton.api.errors import ApiError
from baton.api.params import GenerationParams
from baton.core.protocol.step import Sampling
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint

_FILE = "generation_config.json"
_FALLBACKS = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def read_defaults(source: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """`source` is the value of --generation-config."""
    if source == "auto":
        return checkpoint.read_json(_FILE)
    if source == "vllm":
        return {}
    path = Path(source).expanduser()
    path = path / _FILE if path.is_dir() else path
    try:
        given = json.loads(path.read_bytes())
        defaults = GenerationParams.model_validate({name: given.get(name) for name in _FALLBACKS})
    except (OSError, ValueError, AttributeError) as error:
        cause = "it holds no JSON object" if isinstance(error, AttributeError) else error
        raise SetupError(f"Cannot read --generation-config {path}: {cause}.") from error
    return defaults.model_dump(include=set(_FALLBACKS))


def fill_defaults(defaults: dict[str, Any]) -> dict[str, float]:
    """The value of each sampling parameter for a request that leaves it out."""
    return {
        name: float(fallback if defaults.get(name) is None else defaults[name])
        for name, fallback in _FALLBACKS.items()
    }


def make_sampling(
    params: GenerationParams,
    defaults: dict[str, Any],
    vocab_size: int,
    logprobs: int | None,
    grammar: str | None,
) -> Sampling:
    filled = fill_defaults(defaults)

    def given(name: str) -> float:
        value = getattr(params, name)
        return filled[name] if value is None else float(value)

    bias = {int(id): value for id, value in params.logit_bias.items()}
    check_ids(bias, "logit_bias", vocab_size)
    check_ids(allowed := set(params.allowed_token_ids or ()), "allowed_token_ids", vocab_size)
    if allowed and grammar:
        problem = "allowed_token_ids: this cannot go with a grammar, a schema or strict tools."
        raise ApiError(400, problem, param="allowed_token_ids")
    top_k = given("top_k")
    return Sampling(
        temperature=given("temperature"),
        top_p=given("top_p"),
        top_k=int(top_k) if 0 < top_k < vocab_size else 0,
        min_p=given("min_p"),
        seed=params.seed or 0,  # `Caller.fit` has drawn one if the client gave none.
        logprobs=logprobs,
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        repetition_penalty=given("repetition_penalty"),
        logit_bias=tuple((id, float(value)) for id, value in bias.items()),
        allowed_ids=tuple(sorted(allowed)),
        min_tokens=params.min_tokens,
        grammar=grammar,
    )


def check_ids(ids: Collection[int], param: str, vocab_size: int) -> None:
    for id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= id < vocab_size:
            problem = f"{param}: token id {id!s:.30} is not between 0 and {vocab_size - 1}."
            raise ApiError(400, problem, param=param)
