"""Removes work from Triton's interpreter that has no effect on any result."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any


def speed_up_interpreter() -> None:
    from triton.runtime import interpreter  # type: ignore[import-untyped]

    # The interpreter computes each overflow check, and then discards it unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It also patches `triton.language` at each call of a device function. Once a launch is enough.
    patch, launch = interpreter._patch_lang, interpreter.InterpretedFunction.run
    patched: dict[str, Any] = {}

    def patch_once(function: Callable[..., Any]) -> Any:
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args: Any, **options: Any) -> Any:
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, launch_afresh
