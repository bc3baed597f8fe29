"""The C extension. Arrays are C-contiguous; a wrong type, shape or index raises ValueError."""

from collections.abc import Callable
from typing import NewType

import numpy as np
from numpy.typing import NDArray

Context = NewType("Context", object)
Experts = NewType("Experts", object)
Matrix = NewType("Matrix", object)
Plan = NewType("Plan", object)

_Floats = NDArray[np.float32]
_Activation = tuple[float, float, float, float]  # alpha, beta, offset, limit
_Quantization = tuple[int, int, int, int, bool, tuple[tuple[int, int], ...]]  # see `Quantization`
_Ints = NDArray[np.int32]
# The pool, the offset in the state, and of a `Batch`: row_starts, lengths and the state's fields.
_States = tuple[NDArray[np.uint8], int, _Ints, _Ints, _Ints, _Ints, _Ints]
# The memory, its dtype, the entries in a block, the bytes from one entry and from one block to the
# next, the block tables, and the sequence of each row.
_Entries = tuple[NDArray[np.uint8], int, int, int, int, _Ints, _Ints]

BFLOAT16: int
FLOAT16: int
FLOAT32: int
INT8: int
FLOAT8: int
STREAMS: int  # There is also a constant for each quantized member of `Coding`, by its name.
CACHE_SLACK: int  # The bytes that a cache's memory needs after its last page.

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor can run, fastest first."""

def likes_streams_apart() -> bool:
    """Whether this processor reads memory faster in several distant places at once."""

def new_context(instruction_set: str, num_threads: int, /) -> Context:
    """The threads, the caller's among them. The others end when the context is collected."""

def count_lanes(context: Context, /) -> int: ...
def share_cores(context: Context, fd: int, num_workers: int, own: int, /) -> None: ...
def claim_cores(context: Context, weight: float, /) -> None: ...
def withheld_seconds(context: Context, /) -> float: ...
def new_plan(
    memory: NDArray[np.uint8],
    dtype: int,
    shape: tuple[int, ...],
    block_bytes: int,
    is_latent: bool,
    row_starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    block_tables: NDArray[np.int32],
    /,
) -> Plan:
    """A checked copy of a batch, for the cache of that dtype and logical shape in `memory`."""

def pack(
    context: Context,
    allocate: Callable[[int], NDArray[np.uint8]],
    streams_apart: bool,
    dtype: int,
    weight: NDArray[np.int16 | np.float32],
    up: NDArray[np.int16 | np.float32] | None,
    bias: _Floats | None,
    /,
) -> Matrix:
    """Copy a weight into panels; 16-bit floats come as int16. With `up`, `weight` is its gate."""

def adopt(
    context: Context,
    find: Callable[[int], NDArray[np.uint8]],
    streams_apart: bool,
    dtype: int,
    num_outputs: int,
    num_inputs: int,
    is_gated: bool,
    quantization: _Quantization | None,
    /,
) -> Matrix:
    """A matrix on memory that is filled already. `find` gives each section, perhaps read-only."""

def pack_experts(context: Context, matrices: tuple[Matrix, ...], /) -> Experts:
    """`matrices` are the gated matrix and the down matrix of each expert in turn."""

def embed(context: Context, table: Matrix, tokens: NDArray[np.int32], out: _Floats, /) -> None: ...
def normalize(
    context: Context, x: _Floats, addend: _Floats | None, gain: _Floats, eps: float, out: _Floats, /
) -> None: ...
def linear(
    context: Context,
    parts: tuple[Matrix, ...],
    x: _Floats,
    activation: _Activation | None,
    out: _Floats,
    /,
) -> None: ...
def linear_by_head(
    context: Context, matrix: Matrix, num_heads: int, x: _Floats, out: _Floats, /
) -> None: ...
def sigmoid(context: Context, x: _Floats, /) -> None: ...
def activate(
    context: Context, gate_up: _Floats, activation: _Activation, out: _Floats, /
) -> None: ...
def choose_entries(
    context: Context,
    queries: _Floats,
    num_heads: int,
    weights: _Floats,
    keys: _Entries,
    counts: _Ints,
    ids: _Ints,
    /,
) -> None: ...
def attend_chosen(
    context: Context,
    queries: _Floats,
    num_heads: int,
    sources: tuple[tuple[_Entries, _Ints], ...],
    scale: float,
    sinks: _Floats | None,
    out: _Floats,
    /,
) -> None: ...
def route(
    context: Context,
    logits: _Floats,
    bias: _Floats | None,
    scoring: int,
    renormalize: bool,
    scale: float,
    num_groups: int,
    top_groups: int,
    ids: NDArray[np.int32],
    weights: _Floats,
    /,
) -> None: ...
def mix_experts(
    context: Context,
    experts: Experts,
    x: _Floats,
    activation: _Activation,
    ids: NDArray[np.int32],
    weights: _Floats,
    out: _Floats,
    /,
) -> None: ...
def cos_sin(angles: _Floats, out: _Floats, /) -> None: ...
def attend(
    context: Context,
    plan: Plan,
    layer: int,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    scale: float,
    soft_cap: float,
    window: int,
    q_norm: _Floats | None,
    q_eps: float,
    k_norm: _Floats | None,
    k_eps: float,
    sinks: _Floats | None,
    writes: bool,
    rotation: _Floats | None,
    qkv: _Floats,
    out: _Floats,
    /,
) -> None: ...
def convolve(
    context: Context,
    states: _States,
    weight: _Floats,
    bias: _Floats,
    has_silu: bool,
    x: _Floats,
    out: _Floats,
    /,
) -> None: ...
def scan(
    context: Context,
    states: _States,
    sizes: tuple[int, int, int, int],  # heads, key heads, key_dim, value_dim
    rate: _Floats,
    step_bias: _Floats,
    step_limits: tuple[float, float],
    skip: _Floats | None,
    norm: tuple[_Floats | None, float],
    qkv: _Floats,
    x: _Floats,
    out: _Floats,
    /,
) -> None: ...
def sample(
    context: Context,
    logits: _Floats,
    temperature: _Floats,
    top_k: NDArray[np.int32],
    top_p: _Floats,
    keys: NDArray[np.uint32],
    out: NDArray[np.int64],
    /,
) -> None: ...
