"""Rewrites the words of a command that takes settings, so that vLLM's command lines parse too."""

import json
import os
from collections import deque
from collections.abc import Iterable, Mapping

from baton.errors import describe_unknown
from baton.settings.vllm import SHORT_FLAGS

_PAIRS, _NAMES, _ORIGINS = "--lora-modules", "--served-model-name", "--allowed-origins"
_SPECULATIVE = "--speculative-config"


def tidy(words: list[str], takes_value: Mapping[str, bool]) -> list[str]:
    """Gives each flag its one spelling and one value. Raises ValueError for unknown flags."""
    rest, tidied, unknown, models = deque(words), [], [], []
    lists: dict[str, list[str]] = {}
    speculative: dict[str, str] = {}
    while rest:
        word = rest.popleft()
        if word == "--" or not word.startswith("-"):
            models += [word] if word != "--" else [rest.popleft() for _ in range(len(rest))]
            continue
        given, equals, value = word.partition("=")
        flag, dot, key = given.replace("_", "-").partition(".")
        flag = SHORT_FLAGS.get(flag, flag)
        if flag not in (*takes_value, "--model") or (dot and flag != _SPECULATIVE):
            unknown.append(given)
        elif not takes_value.get(flag, True):
            tidied.append(flag + equals + value)
        elif not (equals or rest):
            return [flag]  # The parser says that it needs a value.
        else:
            value = value if equals else rest.popleft()
            if flag == "--model":
                models.append(value)
            elif dot:
                speculative[key] = value
            elif flag in (_PAIRS, _NAMES, _ORIGINS):
                earlier = lists.get(flag, []) if flag != _NAMES else []
                lists[flag] = [*earlier, value, *_take_more(flag, rest)]
            else:
                tidied += [flag, value]
    if unknown:
        raise ValueError(describe_unknown("option", {flag: flag for flag in unknown}, takes_value))
    if not models and len(names := lists.get(_NAMES, [])) > 1:  # --served-model-name NAME MODEL
        may_be_elsewhere = "--config" in tidied or "BATON_MODEL" in os.environ
        if not may_be_elsewhere or "/" in names[-1] or os.path.exists(names[-1]):
            models.append(names.pop())
    for flag, values in lists.items():
        tidied += [flag, "\n".join(values) + "\n" * (flag == _PAIRS)]
    if speculative:
        tidied += [_SPECULATIVE, json.dumps(speculative)]
    return [*tidied, "--", *models]


def _take_more(flag: str, rest: deque[str]) -> Iterable[str]:
    """A list goes on up to the next flag, or to a word that must be the model."""
    sign = {_PAIRS: "=", _ORIGINS: "://"}.get(flag, "")
    while rest and not rest[0].startswith("-") and sign in rest[0]:
        yield rest.popleft()
