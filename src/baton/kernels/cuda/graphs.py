"""CUDA graphs for small steps, where launching the kernels would take longer than running them."""

import gc
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda.plan import DECODE_ROWS, Bucket, Planner, find_starts, pack
from baton.kernels.steps import Batch, Graph, Outputs, PassPlan, StepShape

MAX_RANK = 256
"""A step runs without a graph if an adapter's ranks for one fused matrix add up to more."""

# The rows of each graph, for steps that only decode and for steps that also have a few chunks.
_DECODE_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_MIXED_ROWS = (16, 32, 64, *range(128, 769, 64))
# Steps with adapters have graphs of their own. There are fewer, since each delays the start.
_ADAPTED_DECODE_ROWS = (1, 4, 8, 16, 32, 64, 128, 256, 512)
_ADAPTED_MIXED_ROWS = (64, 256, 768)
_MAX_CHUNKS = 8


class Graphs:
    """Loads a step into the smallest graph that fits it, padded with rows that do nothing.

    Each graph is captured for one bucket, which fixes the length of each of the step's lists. A
    graph's addresses are fixed too, so all graphs read their lists from one buffer and write their
    outputs to the same ones. In Triton's interpreter, the same padded steps run without a graph.
    """

    def __init__(
        self,
        compute: Callable[[PassPlan], Outputs],
        planner: Planner,
        largest: StepShape,
        device: torch.device,
    ) -> None:
        self._compute, self._planner = compute, planner
        self._buckets = sorted(set(_list_buckets(largest)))
        self._sizes = {b: planner.size_lists(b, largest.state_blocks) for b in self._buckets}
        most = Bucket(*map(max, zip(*self._buckets, strict=True)))
        self._output_rows = most.num_sampled, most.num_rows
        self._outputs: dict[int, Tensor] = {}  # by their place in `Outputs`
        capacity = max(find_starts(sizes)["tables"] for sizes in self._sizes.values())
        num_sequences = min(largest.num_sequences, most.num_rows)
        capacity += num_sequences * largest.table_width * largest.num_tables
        self._packed = torch.zeros(capacity, dtype=torch.int32, device=device)  # Zeros are padding.
        self._plans = {
            bucket: planner.unpack(self._packed, sizes, largest.num_tables, MAX_RANK)
            for bucket, sizes in self._sizes.items()
        }
        self._replays: dict[Bucket, Callable[[], None]] = {
            bucket: partial(self._step, bucket) for bucket in self._buckets
        }
        if device.type == "cuda":
            with _without_collection():
                self._capture()

    def load(self, batch: Batch) -> Graph | None:
        """None if the batch fits no graph."""
        needs = Bucket.of(batch)
        for bucket in self._buckets[bisect_left(self._buckets, needs[:1]) :]:
            is_alike = bool(needs.num_adapters) == bool(bucket.num_adapters)
            if is_alike and all(map(operator.le, needs, bucket)):
                packed = torch.from_numpy(pack(self._planner.list_work(batch), self._sizes[bucket]))
                # Each step pins memory of its own, since the last one's copy may not have run yet.
                staged = packed.pin_memory() if self._packed.is_cuda else packed
                self._packed[: len(packed)].copy_(staged, non_blocking=True)
                return Graph(self._plans[bucket], partial(self._replay, bucket, batch))
        return None

    def _replay(self, bucket: Bucket, batch: Batch) -> Outputs:
        self._replays[bucket]()
        wanted = enumerate((len(batch.logit_rows), len(batch.tokens)))
        return Outputs(*(self._outputs[i][:n] if i in self._outputs else None for i, n in wanted))

    def _step(self, bucket: Bucket) -> None:
        with np.errstate(all="ignore"):  # The interpreter would warn of garbage in padding rows.
            outputs = self._compute(self._plans[bucket])
        for i, output in enumerate(outputs):
            if output is not None:
                if i not in self._outputs:
                    self._outputs[i] = output.new_empty(self._output_rows[i], output.shape[1])
                self._outputs[i][: len(output)] = output

    def _capture(self) -> None:
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for bucket in reversed(self._buckets):  # Small graphs reuse the memory of large ones.
            with torch.cuda.stream(stream):
                self._step(bucket)  # Triton, cuBLAS and NCCL cannot set themselves up in a capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                self._step(bucket)
            graph.replay()  # The first replay uploads the graph, which no request should wait for.
            torch.cuda.synchronize()
            self._replays[bucket] = graph.replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """A capture fails if the garbage collector destroys an older graph in the middle of it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _list_buckets(largest: StepShape) -> Iterator[Bucket]:
    def bucket(num_rows: int, num_adapters: int, num_chunks: int, num_sampled: int) -> Bucket:
        # A sequence saves its state once, and now and then takes a snapshot too.
        num_saves = 2 * (num_chunks + num_sampled) + num_rows // 16
        return Bucket(num_rows, num_adapters, num_chunks, num_sampled, num_saves)

    most_decoded = min(largest.num_sequences * DECODE_ROWS, largest.num_rows)
    for num_adapters, decodes, mixed in (
        (0, _DECODE_ROWS, _MIXED_ROWS),
        (largest.num_adapters, _ADAPTED_DECODE_ROWS, _ADAPTED_MIXED_ROWS),
    ):
        for rows in (min(rows, most_decoded) for rows in decodes):
            yield bucket(rows, num_adapters, 0, rows)
        for rows in (min(rows, largest.num_rows) for rows in mixed):
            yield bucket(rows, num_adapters, _MAX_CHUNKS, min(rows, largest.num_sequences))
