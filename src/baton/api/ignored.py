"""Logs what clients send and Baton ignores, once for each name."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)

_MAX_NAMES = 1024  # Clients choose the names, so they must not fill the memory or the log.
_seen: set[str] = set()


def log_ignored(kind: str, names: Iterable[str]) -> None:
    for name in names:
        if len(_seen) >= _MAX_NAMES:
            return
        if (text := f"the {kind} {name!a:.80}") not in _seen:
            _seen.add(text)
            log.warning(f"A request has {text}, which Baton ignores. This is logged only once.")
