"""Shortens the imports with which each process starts."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


def import_libraries_lightly() -> None:
    """Imports two libraries without the optional packages that they would load if they found them.

    With torch, transformers imports much model code, which takes seconds. Baton uses it only for
    tokenizers and configs, and a gateway needs no torch at all. gguf needs mistral_common only to
    convert models. torch and mistral_common can still be imported afterwards.
    """
    for library, unneeded in (("transformers", "torch"), ("gguf", "mistral_common")):
        if unneeded not in sys.modules:
            sys.modules[unneeded] = None  # type: ignore[assignment]  # This hides a module.
            try:
                import_module(library)
            finally:
                del sys.modules[unneeded]


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Imports make many objects that live for ever, so the garbage collector may skip them."""
    gc.disable()
    try:
        import_libraries_lightly()
        yield
    finally:
        gc.freeze()
        gc.enable()
