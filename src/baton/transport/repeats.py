"""Sends the large parts of a request once, however many choices it has.

A request with 1,024 choices becomes 1,024 `Submit` messages, which share their grammar, biases and
stop ids, and often their prompt. Written out, a 350 KB request would be 350 MB on the link. A link
keeps its messages in order, so a `Submit` can leave out what it shares with the one before it.
"""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton.core.protocol.messages import Generation, Submit
from baton.core.protocol.step import Sampling

_BLANKS: dict[str, Any] = {
    "prompt": [],
    "stop_ids": frozenset(),
    "salt": "",
    "grammar": None,
    "logit_bias": (),
}


class Repeat(Struct, frozen=True, tag=True):
    """A `Submit` with the fields in `names` left blank, because the previous one had the same."""

    submit: Submit
    names: list[str]


class Repeats:
    """Remembers the previous `Submit`. Each end of a link has one for each direction."""

    def __init__(self) -> None:
        self._last = _BLANKS

    def shorten(self, submit: Submit) -> Repeat:
        last, self._last = self._last, _read(submit.generation)
        names = [name for name, value in self._last.items() if value is last[name]]
        return Repeat(_write(submit, {name: _BLANKS[name] for name in names}), names)

    def restore(self, repeat: Repeat) -> Submit:
        shared = {name: value for name, value in self._last.items() if name in repeat.names}
        submit = _write(repeat.submit, shared)
        self._last = _read(submit.generation)
        return submit


def _read(generation: Generation) -> dict[str, Any]:
    return {
        name: getattr(generation.sampling if _is_sampling(name) else generation, name)
        for name in _BLANKS
    }


def _write(submit: Submit, values: dict[str, Any]) -> Submit:
    of_sampling = {name: value for name, value in values.items() if _is_sampling(name)}
    others = {name: value for name, value in values.items() if not _is_sampling(name)}
    sampling = replace(submit.generation.sampling, **of_sampling)
    return replace(submit, generation=replace(submit.generation, sampling=sampling, **others))


def _is_sampling(name: str) -> bool:
    return name in Sampling.__struct_fields__
