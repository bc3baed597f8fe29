"""Profiles a running server: makes it run steps of many shapes, and reads how long they took."""

import secrets
import sys
from datetime import datetime
from statistics import median

import msgspec
from msgspec import Struct

from baton.bench.client import Client, connect
from baton.bench.load import Load
from baton.bench.progress import showing_progress
from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request, Workload
from baton.core.engine.costs import Terms
from baton.core.protocol.state import StepRecord
from baton.errors import SetupError
from baton.plan.fit import fit_costs
from baton.plan.profile import FORMAT, VERSION, CacheShape, Capacity, Profile

_TIMEOUT_S = 600
_VOCAB_SIZE = 256  # A token's id changes no cost, and every model has these.
_NUM_PINGS = 8
_SHORT_PROMPT = 4


class _Limits(Capacity, frozen=True, kw_only=True, forbid_unknown_fields=False):
    speculative_tokens: int
    pipeline_parallel_size: int
    workers_sharing_cores: int = 1
    workers_sharing_experts: int = 1


class _Cache(Struct, frozen=True):
    block_bytes: int = 0
    windows: tuple[int | None, ...] = (None,)
    state_blocks: int = 0
    snapshot_interval: int = 0
    handoff_snapshot_interval: int = 0
    longest_sequence: int = sys.maxsize

    @property
    def shape(self) -> CacheShape:
        return CacheShape(
            windows=self.windows,
            state_bytes=self.state_blocks * self.block_bytes,
            snapshot_interval=self.snapshot_interval or 1,
            handoff_snapshot_interval=self.handoff_snapshot_interval or 1,
        )


class _Worker(Struct):
    id: str
    role: str
    status: str
    kernels: str | None
    steps: int = 0
    limits: _Limits | None = None
    kv_bytes_per_token: int = 0
    cache: _Cache = _Cache()
    recent_steps: list[StepRecord] = []


class _State(Struct):
    workers: list[_Worker]


async def measure(url: str, api_key: str | None) -> Profile:
    """Profiles the server.

    Its workers are assumed to be alike, so all their steps go into one fit.
    """
    async with connect(url, api_key, _TIMEOUT_S) as client:
        card = await client.find_model(None)
        before = await _read_workers(client)
        _check(before)
        prefill, decode = (_capacity_of(before, role) for role in ("prefill", "decode"))
        print(f"Measuring {card.id} at {url.removesuffix('/v1')}.", file=sys.stderr)
        load = Load(client, {"model": card.id, "temperature": 0}, _VOCAB_SIZE, secrets.token_hex(8))
        await _play(load, _rounds(before, prefill, decode))
        after = await _read_workers(client)
    counts = {worker.id: worker.steps for worker in before}
    steps = [
        (
            Terms(step.rows, step.pairs, step.context, step.logit_rows),
            step.duration_s * step.core_share,
        )
        for worker in after
        if (num_new := worker.steps - counts.get(worker.id, 0)) > 0
        for step in worker.recent_steps[-num_new:]
    ]
    if not steps:
        raise SetupError(f"The workers at {url} were lost while they were measured.")
    costs = fit_costs(steps)
    ping_s = median(sample.chunks_ms[0] for sample in load.samples[:_NUM_PINGS]) / 1000
    return Profile(
        format=FORMAT,
        version=VERSION,
        model=card.id,
        kernels=before[0].kernels or "",
        date=datetime.now().astimezone().isoformat(timespec="seconds"),
        kv_bytes_per_token=before[0].kv_bytes_per_token,
        cache=before[0].cache.shape,
        request_s=round(max(0.0, ping_s - costs.predict(Terms(1, 1, 1, 1))), 6),
        costs=costs,
        prefill=prefill,
        decode=decode,
        workers_sharing_cores=max(w.limits.workers_sharing_cores for w in before if w.limits),
    )


async def _read_workers(client: Client) -> list[_Worker]:
    try:
        return msgspec.json.decode(await client.get("/state?recent_steps=1"), type=_State).workers
    except (msgspec.DecodeError, ValueError) as error:
        raise SetupError(f"{client.url} is not a Baton server: {error}.") from error


def _check(workers: list[_Worker]) -> None:
    if not workers:
        raise SetupError("The server has no worker to measure.")
    for worker in workers:
        if worker.status != "serving" or not worker.limits:
            raise SetupError(f"{worker.id} is {worker.status}. Measure when all are serving.")
        if worker.limits.workers_sharing_experts > 1:
            raise SetupError(
                f"{worker.id} has expert parallelism (--enable-expert-parallel), which a plan does "
                "not model. Measure a worker without it."
            )
        if worker.limits.pipeline_parallel_size > 1 or worker.limits.speculative_tokens:
            raise SetupError(
                f"{worker.id} has pipeline stages or speculative decoding, which a plan does not "
                "model. Measure a worker without them."
            )


def _capacity_of(workers: list[_Worker], role: str) -> Capacity:
    worker = next((worker for worker in workers if worker.role == role), workers[0])
    return Capacity(**{name: getattr(worker.limits, name) for name in Capacity.__struct_fields__})


def _rounds(workers: list[_Worker], prefill: Capacity, decode: Capacity) -> list[list[Lane]]:
    """The rounds of requests to measure with. The lanes of one round run concurrently."""
    room = min(prefill.max_model_len, decode.max_model_len)
    room = min(room, *(worker.cache.longest_sequence for worker in workers))
    num_decoders = max(1, sum(worker.role == "decode" for worker in workers))

    def request(length: int, num_out: int, num_shared: int = 0) -> Request:
        length = max(1, min(length, room - num_out))
        return Request(Shape(length, ((0, min(num_shared, length)),)), min(num_out, room - length))

    def streams(size: int, *lengths: int) -> list[Lane]:
        return [Lane([request(*lengths)] * min(size, decode.max_num_seqs) * num_decoders)]

    chunk = prefill.max_num_batched_tokens
    longest = 4 * chunk
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 64, 128, 256) if size < decode.max_num_seqs]
    prompts = [request(max(1, chunk >> shift), 1) for shift in (4, 3, 2, 1, 0, 1, 2, 3, 4)]
    return [
        [Lane([request(1, 1)] * _NUM_PINGS, num_clients=1)],
        *(streams(size, _SHORT_PROMPT, max(12, 64 // size)) for size in sizes),
        streams(decode.max_num_seqs, _SHORT_PROMPT, 12),
        [Lane([*prompts, request(longest, 1, longest)], num_clients=1)],
        *(streams(size, longest, 32, longest) for size in (1, 4, 8)),  # The prompt is cached.
        *(streams(size, _SHORT_PROMPT, 48) for size in (4, 2, 1)),
    ]


async def _play(load: Load, rounds: list[list[Lane]]) -> None:
    everything = Workload("measuring", [lane for lanes in rounds for lane in lanes])
    async with showing_progress(everything, load):
        for lanes in rounds:
            await load.play(Workload("", lanes))
            if errors := [sample.error for sample in load.samples if sample.error]:
                raise SetupError(f"A request failed while the server was measured. {errors[0]}")
