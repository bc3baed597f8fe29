"""What a plan knows of a worker, and the JSON file that keeps it."""

import difflib
import math
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from baton.bench.files import Header, read_file, write_file
from baton.core.engine.costs import Terms
from baton.core.protocol.limits import Limits
from baton.errors import SetupError
from baton.settings.definition import may_differ_by_role

FORMAT = "baton-profile"
VERSION = 3

_LIMIT = "max_model_len"

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Seats = Annotated[int, Meta(ge=1, le=65536)]
Cost = Annotated[float, Meta(ge=0, le=1e6)]
Span = Annotated[float, Meta(gt=0, le=1e9)]


class Capacity(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings that shape a worker's schedule."""

    max_model_len: Count
    max_num_seqs: Seats
    max_num_batched_tokens: Count
    block_size: Annotated[int, Meta(ge=1, le=1024)]
    num_kv_blocks: Count
    max_inflight_loads: Seats
    max_queued_requests: Count
    min_remote_tokens: Count
    queue_timeout: Span
    request_timeout: Span
    target_itl_ms: Span | None = None


class Costs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A step's costs in seconds.

    Its first rows are nearly free, since reading weights dominates.
    """

    step_s: Span
    row_s: list[tuple[Count, Cost]]  # pairs of a row count and the cost of each row beyond it
    pair_s: Cost
    context_s: Cost
    logit_row_s: Cost

    def predict(self, terms: Terms) -> float:
        seconds, rows = self.step_s, terms.rows
        for beyond, row_s in reversed(self.row_s):
            if rows > beyond:
                seconds, rows = seconds + (rows - beyond) * row_s, beyond
        attention_s = terms.pairs * self.pair_s + terms.context * self.context_s
        return seconds + attention_s + terms.logit_rows * self.logit_row_s

    def __post_init__(self) -> None:
        if self.row_s != sorted(self.row_s):
            raise ValueError("row_s must be in the order of its rows")


class CacheShape(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a sequence keeps, in the terms of `Limits`."""

    windows: Annotated[tuple[Count | None, ...], Meta(min_length=1, max_length=1024)] = (None,)
    state_bytes: Annotated[int, Meta(ge=0, lt=2**40)] = 0
    snapshot_interval: Count = 1
    handoff_snapshot_interval: Count = 1


class Profile(Header, kw_only=True, forbid_unknown_fields=True):
    model: str
    kernels: str
    date: str
    kv_bytes_per_token: Count
    request_s: Cost  # what a request takes outside of steps
    costs: Costs
    prefill: Capacity
    decode: Capacity
    workers_sharing_cores: Seats = 1  # The costs are on all their cores. Version 1 lacks this.
    cache: CacheShape = CacheShape()  # Versions 1 and 2 lack this.

    def limits(self, capacity: Capacity, num_merged: int = 1) -> Limits:
        """A worker's limits, if so many of its blocks are merged into one."""
        block_size, cache = capacity.block_size * num_merged, self.cache
        block_bytes = self.kv_bytes_per_token * block_size / len(cache.windows)
        interval = math.ceil(cache.snapshot_interval / block_size) * block_size
        in_handoffs = math.ceil(cache.handoff_snapshot_interval / interval) * interval
        return Limits(
            max_model_len=capacity.max_model_len,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            block_size=block_size,
            num_blocks=math.ceil(capacity.num_kv_blocks / num_merged) * len(cache.windows),
            max_inflight_loads=capacity.max_inflight_loads,
            max_queued_requests=capacity.max_queued_requests,
            min_remote_tokens=capacity.min_remote_tokens,
            steps_in_flight=2,
            lookahead=True,
            target_step_s=capacity.target_itl_ms and capacity.target_itl_ms / 1000,
            windows=tuple(sorted(cache.windows, key=lambda window: window or 0)),
            state_blocks=math.ceil(cache.state_bytes / block_bytes),
            snapshot_interval=interval if cache.state_bytes else 0,
            handoff_snapshot_interval=in_handoffs if cache.state_bytes else 0,
        )


def write_profile(path: Path, profile: Profile) -> None:
    write_file(path, msgspec.json.format(msgspec.json.encode(profile)))


def read_profile(path: Path) -> Profile:
    return read_file(path, Profile, Header(FORMAT, VERSION), "a profile of baton plan")


def parse_overrides(texts: list[str]) -> dict[str, dict[str, object]]:
    """`NAME=VALUE` or `ROLE.NAME=VALUE`, as the new values for each role."""
    changes: dict[str, dict[str, object]] = {"prefill": {}, "decode": {}}
    kinds = {field.name: field.type for field in msgspec.structs.fields(Capacity)}
    for text in texts:
        target, equals, value = text.partition("=")
        role, _, name = target.strip().lower().replace("-", "_").rpartition(".")
        if not equals or (role and role not in changes):
            raise SetupError(f"--set {text} should look like NAME=VALUE or prefill.NAME=VALUE.")
        if name not in kinds:
            (nearest,) = difflib.get_close_matches(name, kinds, 1, 0)
            raise SetupError(f"A plan has no setting {name}. Did you mean {nearest}?")
        if role and not may_differ_by_role(name):
            raise SetupError(f"--set {target} holds for the whole server, not for one role.")
        try:
            for own in [changes[role]] if role else changes.values():
                own[name] = msgspec.convert(value.strip(), kinds[name], strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"Bad value {value!r} for --set {target}: {error}.") from error
    return changes


def override(profile: Profile, changes: dict[str, dict[str, object]]) -> Profile:
    """As in `baton serve`, one role's context limit is the other's too, unless that has its own."""
    limit = {name: v for own in changes.values() for name, v in own.items() if name == _LIMIT}
    capacities = {
        role: msgspec.structs.replace(getattr(profile, role), **limit | own)
        for role, own in changes.items()
    }
    return msgspec.structs.replace(profile, **capacities)
