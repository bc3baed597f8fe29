"""Imports transformers without torch. Baton uses transformers only for tokenizers and configs."""

import sys
from importlib import import_module


def import_transformers_without_torch() -> None:
    """If transformers finds torch, it imports torch and much model code. That takes seconds, and a
    gateway needs no torch at all.

    torch can still be imported afterwards.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # This is how Python hides a module.
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
