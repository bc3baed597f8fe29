"""The C extension. Arrays are C-contiguous; a wrong type, shape or index raises ValueError."""

from collections.abc import Callable
from typing import NewType

import numpy as np
from numpy.typing import NDArray

Context = NewType("Context", object)
Matrix = NewType("Matrix", object)
Plan = NewType("Plan", object)

BFLOAT16: int
FLOAT16: int
FLOAT32: int
CACHE_SLACK: int  # The bytes that a cache's memory needs after its last page.

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor can run, fastest first."""

def new_context(instruction_set: str, num_threads: int, /) -> Context:
    """The threads, the caller's among them. The others end when the context is collected."""

def new_plan(
    memory: NDArray[np.uint8],
    dtype: int,
    shape: tuple[int, ...],
    row_starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    block_tables: NDArray[np.int32],
    frequencies: NDArray[np.float32],
    /,
) -> Plan:
    """A checked copy of a batch, for the cache of that dtype and logical shape in `memory`."""

def pack(
    context: Context,
    allocate: Callable[[int], NDArray[np.uint8]],
    dtype: int,
    weight: NDArray[np.int16 | np.float32],
    up: NDArray[np.int16 | np.float32] | None,
    bias: NDArray[np.float32] | None,
    /,
) -> Matrix:
    """Copy a weight into panels; 16-bit floats come as int16. With `up`, `weight` is its gate."""

def embed(
    context: Context, table: Matrix, tokens: NDArray[np.int32], out: NDArray[np.float32], /
) -> None: ...
def linear(
    context: Context,
    matrix: Matrix,
    x: NDArray[np.float32],
    norm: NDArray[np.float32] | None,
    eps: float,
    out: NDArray[np.float32],
    accumulate: bool,
    extra: NDArray[np.float32] | None = None,
    /,
) -> None: ...
def attend(
    context: Context,
    plan: Plan,
    layer: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    window: int,
    q_norm: NDArray[np.float32] | None,
    q_eps: float,
    k_norm: NDArray[np.float32] | None,
    k_eps: float,
    qkv: NDArray[np.float32],
    out: NDArray[np.float32],
    /,
) -> None: ...
def sample(
    context: Context,
    logits: NDArray[np.float32],
    temperature: NDArray[np.float32],
    top_k: NDArray[np.int32],
    top_p: NDArray[np.float32],
    keys: NDArray[np.uint32],
    out: NDArray[np.int64],
    /,
) -> None: ...
