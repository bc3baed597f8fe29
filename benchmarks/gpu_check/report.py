"""Runs checks one by one, so that a failure does not hide those after it."""

import traceback
from collections.abc import Callable
from typing import ParamSpec

Arguments = ParamSpec("Arguments")


class Report:
    def __init__(self) -> None:
        self.num_passed = 0
        self.num_failed = 0

    def check(
        self,
        name: str,
        check: Callable[Arguments, str | None],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """A check fails by raising. It may return a remark."""
        try:
            remark = check(*args, **kwargs)
        except Exception:
            self.num_failed += 1
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        else:
            self.num_passed += 1
            print(f"ok      {name}" + (f": {remark}" if remark else ""), flush=True)
