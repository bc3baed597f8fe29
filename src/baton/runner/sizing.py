"""Fits a worker's limits to its model and to the memory there is."""

import math

import torch
from msgspec.structs import replace

from baton.cache_spec import CacheSpec
from baton.core.protocol.limits import Limits
from baton.errors import SetupError
from baton.host import PROCESS_BYTES, available_memory, count_cores
from baton.model.spec import ModelSpec
from baton.runner.preflight import shard_of
from baton.settings import Settings
from baton.system import describe_size

_MAX_DEFAULT_CPU_POOL = 4 << 30
_LEAST_SNAPSHOT_INTERVAL = 64
_SNAPSHOTS_PER_KV = 4  # By default, a sequence's snapshots take up to this many times its KV.
_KV_PER_HANDOFF_SNAPSHOT = 8  # The snapshots in a handoff add an eighth to its KV.


def count_threads(settings: Settings) -> int:
    if settings.threads:
        return settings.threads
    return max(1, count_cores() // (settings.workers_per_device * settings.num_ranks))


def memory_budget(settings: Settings, device: torch.device) -> int:
    """The bytes of its device that each rank of this worker may use."""
    if device.type == "cuda":
        # The budget is a share of all memory, not of free memory, so start order does not matter.
        total = torch.cuda.get_device_properties(device).total_memory
        return int(total * settings.gpu_memory_utilization / settings.workers_per_device)
    for_ranks = _host_memory(settings, device) - (settings.kv_offload_memory or 0)
    return max(0, for_ranks // settings.num_ranks - PROCESS_BYTES)


def fit_limits(
    settings: Settings,
    spec: ModelSpec,
    device: torch.device,
    kv_dtype: str,
    weight_bytes: int,
    working_bytes: int = 0,
    draft: ModelSpec | None = None,
) -> Limits:
    """The limits of one rank, which needs `working_bytes` beside its weights and its KV pool."""
    on_cpu = device.type == "cpu"
    cache, block_size = spec.cache(kv_dtype), spec.fit_block_size(settings.block_size)
    state_blocks, num_tables = cache.count_state_blocks(block_size), len(cache.windows)
    shares = (shard.cache(spec, kv_dtype) for shard in shard_of(settings).all_ranks)
    sizes = [share.block_bytes(block_size, state_blocks) for share in shares]
    block_bytes = max(sizes)
    if draft:
        block_bytes += draft.cache(kv_dtype).in_first_table().block_bytes(block_size, state_blocks)
    _check_offload(settings, device)
    budget = memory_budget(settings, device)
    spare = budget - weight_bytes - working_bytes
    default_bytes = min(spare // 2, _MAX_DEFAULT_CPU_POOL) if on_cpu else spare
    pool_bytes = settings.kv_cache_memory or max(default_bytes, block_bytes)
    # The setting counts blocks of all layers, each of which is a block of each table.
    num_blocks = (settings.num_kv_blocks or pool_bytes // block_bytes // num_tables) * num_tables
    if num_blocks * block_bytes > spare:
        working = f", the working memory ({describe_size(working_bytes)})" if working_bytes else ""
        knobs = " or --max-num-batched-tokens, a larger --gpu-memory-utilization"
        if on_cpu:
            knobs = " or --kv-offload-memory, a larger --worker-memory"
        raise SetupError(
            f"Too little memory: the weights ({describe_size(weight_bytes)}){working} and the KV "
            f"pool ({describe_size(num_blocks * block_bytes)}) exceed this worker's "
            f"{describe_size(budget)} on {device}. Use a smaller --kv-cache-memory{knobs}, fewer "
            "workers or a smaller model."
        )
    num_stages = settings.pipeline_parallel_size
    limits = Limits(
        max_model_len=settings.max_model_len or spec.max_positions,
        max_num_seqs=settings.max_num_seqs or (64 if on_cpu else 256),
        max_num_batched_tokens=settings.max_num_batched_tokens or (512 if on_cpu else 8192),
        block_size=block_size,
        num_blocks=num_blocks,
        max_inflight_loads=settings.max_inflight_loads,
        max_queued_requests=settings.max_queued_requests,
        min_remote_tokens=settings.min_remote_tokens,
        # A pipeline needs a step for each stage. A single stage needs two: one that runs, and one
        # that is ready the moment the first ends.
        steps_in_flight=max(2, num_stages),
        pipeline_parallel_size=num_stages,
        lookahead=num_stages == 1,
        num_host_blocks=_count_host_blocks(settings, sum(sizes)),
        max_loras=settings.max_loras,
        num_members=settings.num_members,
        short_context=spec.short_context,
        max_drafts=settings.max_drafts,
        has_drafter=spec.drafter is not None,
        target_step_s=settings.target_itl_ms and settings.target_itl_ms / 1000,
        windows=cache.windows,
        state_blocks=state_blocks,
    )
    if limits.pool_tokens < 2:
        state = f" Its recurrent state takes {state_blocks:,}, twice." if state_blocks else ""
        raise SetupError(
            f"Too little memory: a KV pool of {num_blocks} blocks ({describe_size(block_bytes)} "
            f"each) holds no request.{state} Raise --kv-cache-memory or --num-kv-blocks."
        )
    max_model_len = settings.max_model_len or min(spec.max_positions, limits.pool_tokens)
    limits = replace(limits, max_model_len=max_model_len)
    return _space_snapshots(settings, cache, limits) if state_blocks else limits


def _space_snapshots(settings: Settings, cache: CacheSpec, limits: Limits) -> Limits:
    num_tokens = cache.state_bytes / cache.bytes_per_token  # Their KV is as large as a snapshot.
    default = max(
        _LEAST_SNAPSHOT_INTERVAL, 2 ** math.ceil(math.log2(num_tokens / _SNAPSHOTS_PER_KV))
    )
    interval = limits.blocks_for(settings.snapshot_interval or default) * limits.block_size
    in_handoffs = math.ceil(_KV_PER_HANDOFF_SNAPSHOT * num_tokens / interval) * interval
    return replace(limits, snapshot_interval=interval, handoff_snapshot_interval=in_handoffs)


def _count_host_blocks(settings: Settings, block_bytes: int) -> int:
    wanted = settings.kv_offload_memory or 0
    if 0 < wanted < block_bytes:
        raise SetupError(
            f"--kv-offload-memory is less than one block ({describe_size(block_bytes)})."
        )
    return wanted // block_bytes


def _check_offload(settings: Settings, device: torch.device) -> None:
    if (wanted := settings.kv_offload_memory) and wanted > (
        limit := _host_memory(settings, device)
    ):
        raise SetupError(
            f"Too little memory: --kv-offload-memory ({describe_size(wanted)}) exceeds this "
            f"worker's {describe_size(limit)} of host memory. Lower it, or raise --worker-memory."
        )


def _host_memory(settings: Settings, device: torch.device) -> int:
    """The host memory of the whole worker. `baton serve` plans it; other workers measure it."""
    # On a GPU, `workers_per_device` counts the workers on that card, not those on the host.
    share = 1 / settings.workers_per_device if device.type == "cpu" else 1
    return settings.worker_memory or available_memory(share)
