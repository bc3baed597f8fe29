"""Shortens the imports with which each process starts."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


def import_transformers_without_torch() -> None:
    """If transformers finds torch, it imports torch and much model code. That takes seconds, and
    Baton uses transformers only for tokenizers and configs. A gateway needs no torch at all.

    torch can still be imported afterwards.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # This is how Python hides a module.
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Imports make many objects that live for ever, so the garbage collector may skip them."""
    gc.disable()
    try:
        import_transformers_without_torch()
        yield
    finally:
        gc.freeze()
        gc.enable()
