"""Keeps torch out of a gateway, which needs transformers only for tokenizers and configs."""

import sys
from importlib import import_module


def import_transformers_without_torch() -> None:
    """transformers imports torch if it finds it at its own import, which doubles the start time.

    torch can still be imported afterwards, as it is when an adapter is checked.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # This is how Python hides a module.
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
