"""The process of a follower rank. It reads its `RankArgs` from stdin, and ends with rank 0."""

import sys
from typing import Any

import msgspec

from baton.launch.light_imports import importing_quickly
from baton.launch.logs import start_logging
from baton.system import die_with_parent


def follow(fields: dict[str, Any]) -> None:
    """`fields` are those of a `RankArgs`, whose module would import torch too early."""
    name, settings = f"{fields['worker']} rank {fields['rank']}", fields["settings"]
    start_logging(name, settings["log_level"], settings["log_format"])
    with importing_quickly():
        from baton.launch.rank_threads import Rank
        from baton.runner.ranks.messages import RankArgs
    try:
        rank = Rank(msgspec.convert(fields, RankArgs))
    except (EOFError, OSError) as error:
        sys.exit(f"{name} cannot reach rank 0: {error!r}")
    rank.run()


if __name__ == "__main__":
    die_with_parent()
    follow(msgspec.json.decode(sys.stdin.buffer.read()))
