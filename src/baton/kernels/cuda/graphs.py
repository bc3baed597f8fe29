"""CUDA graphs for small steps, where launching the kernels would take longer than running them."""

import operator
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.plan import (
    ALIGNMENT,
    DECODE_ROWS,
    CudaPlan,
    Sizes,
    bucket_for,
    exact_sizes,
    list_work,
    move_work,
    pack,
    starts,
    unpack,
)
from baton.kernels.steps import Batch, Cache, StepShape

# The rows of each graph, for steps that only decode and for steps that also have a few chunks.
_DECODE_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_MIXED_BUCKETS = (16, 32, 64, *range(128, 769, 64))
_MAX_CHUNKS = 8


class Graphs:
    """Runs a step on the smallest graph that fits it, padded with rows that do nothing.

    Each graph is captured for one bucket, which fixes the length of each of the step's lists. A
    graph's addresses are fixed too, so all graphs read their lists from one buffer and write their
    logits to another. In Triton's interpreter, the same padded steps run without a graph.
    """

    def __init__(
        self,
        forward: Callable[[list[CudaPlan]], Tensor],
        caches: list[Cache],
        largest: StepShape,
        device_info: DeviceInfo,
    ) -> None:
        self._forward, self._caches, self._device_info = forward, caches, device_info
        cache = caches[0]  # The work is divided as suits this one, and then moved to the others.
        device, on_gpu = cache.keys.device, cache.keys.is_cuda
        most_decoded = min(largest.num_sequences * DECODE_ROWS, largest.num_rows)
        decodes = {min(rows, most_decoded) for rows in _DECODE_BUCKETS}
        mixed = {min(rows, largest.num_rows) for rows in _MIXED_BUCKETS}
        self._buckets = sorted(
            {bucket_for(rows, rows, 0, cache, device_info) for rows in decodes}
            | {
                bucket_for(rows, largest.num_sequences, _MAX_CHUNKS, cache, device_info)
                for rows in mixed
            }
        )
        capacity = max(starts(bucket)[-1] for bucket in self._buckets)
        capacity += min(largest.num_sequences, self._buckets[-1].tokens) * largest.table_width
        shape = len(caches), capacity + -capacity % ALIGNMENT
        self._packed = torch.zeros(shape, dtype=torch.int32, device=device)  # Zeros are padding.
        self._staged = torch.empty(shape, dtype=torch.int32, pin_memory=on_gpu)
        self._staged_array = self._staged.numpy()
        num_logit_rows = max(bucket.logit_rows for bucket in self._buckets)
        self._logits = torch.empty(
            num_logit_rows, largest.vocab_size, dtype=torch.float32, device=device
        )
        self._replays: dict[Sizes, Callable[[], None]] = {
            bucket: partial(self._step, bucket) for bucket in self._buckets
        }
        if on_gpu:
            self._capture()

    def run(self, batch: Batch) -> Tensor | None:
        """The step's logits, or None if the step fits no graph."""
        first = bisect_left(self._buckets, (len(batch.tokens),))
        if first == len(self._buckets):
            return None
        lists = list_work(batch, self._caches[0], self._device_info)
        needs = exact_sizes(lists)
        for bucket in self._buckets[first:]:
            if all(map(operator.le, needs, bucket)):
                for i, cache in enumerate(self._caches):
                    packed = pack(move_work(lists, batch, cache) if i else lists, bucket)
                    used = i, slice(len(packed))
                    self._staged_array[used] = packed
                    self._packed[used].copy_(self._staged[used], non_blocking=True)
                self._replays[bucket]()
                return self._logits[: needs.logit_rows]
        return None

    def _step(self, bucket: Sizes) -> None:
        plans = [unpack(self._packed[i], bucket, cache) for i, cache in enumerate(self._caches)]
        with np.errstate(all="ignore"):  # The interpreter would warn of garbage in padding rows.
            self._logits[: bucket.logit_rows] = self._forward(plans)

    def _capture(self) -> None:
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for bucket in reversed(self._buckets):  # Small graphs reuse the memory of large ones.
            with torch.cuda.stream(stream):
                self._step(bucket)  # Triton and cuBLAS cannot set themselves up during a capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                self._step(bucket)
            graph.replay()  # The first replay uploads the graph, which no request should wait for.
            torch.cuda.synchronize()
            self._replays[bucket] = graph.replay
