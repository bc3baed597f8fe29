"""What to send and when: the built-in workloads, and those that flags describe."""

import math
import random
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

from baton.bench.options import MAX_COUNT, BenchOptions
from baton.bench.prompts import TEXT, Messages, read_prompts
from baton.bench.rows import read_rows
from baton.bench.traces import INPUT_LENGTH, Shape, is_trace_row, read_trace
from baton.errors import SetupError

_NUM_RANDOM_PROMPTS = 32
_CUSTOM_OUTPUT_LEN = 256


@dataclass(frozen=True)
class Request:
    prompt: Shape | str | Messages  # Messages go to the chat route.
    output_len: int
    at_s: float = 0.0
    ignore_eos: bool = True


@dataclass(frozen=True)
class Lane:
    """Each request leaves in turn, once its time has come and one of the clients is free."""

    requests: list[Request]
    num_clients: int | None = None
    is_measured: bool = True  # Otherwise it is a disturbance, and its latencies are left out.


@dataclass(frozen=True)
class Workload:
    name: str
    lanes: list[Lane]

    @property
    def requests(self) -> list[Request]:
        return [request for lane in self.lanes for request in lane.requests]


ALL = ("single", "batch", "long", "prefix", "interference")
"""What `--workload all` runs."""

BUILT_IN = {
    "single": [Lane([Request(Shape(128), 128)] * 3, num_clients=1)],
    "batch": [Lane([Request(Shape(128), 128)] * 32, num_clients=16)],
    "long": [Lane([Request(Shape(1024), 128)] * 16, num_clients=8)],
    "prefix": [Lane([Request(Shape(1088, blocks=((0, 1024),)), 32)] * 24, num_clients=8)],
    "interference": [
        Lane([Request(Shape(32), 384)] * 4, num_clients=4),
        Lane([Request(Shape(1536), 1, at_s=1.5)] * 4, num_clients=1, is_measured=False),
    ],
    # These are short enough for a model of a billion parameters on a few cores.
    "single-brief": [Lane([Request(Shape(32), 64)] * 2, num_clients=1)],
    "batch-brief": [Lane([Request(Shape(64), 64)] * 8, num_clients=8)],
    "long-brief": [Lane([Request(Shape(1024), 16)] * 2, num_clients=2)],
}

# The flags that shape each kind of load. One that would do nothing is refused.
_COUNTED = {"num_prompts", "max_concurrency"}
_PACED = _COUNTED | {"request_rate", "burstiness"}
_FLAGS = {
    "--workload": {"workload", "vocab_size"},
    "random prompts": _PACED
    | {"random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len"}
    | {"prefix_repetition_num_prefixes", "vocab_size"},
    "a file of prompts": _PACED | {"dataset_path", "custom_output_len", "skip_chat_template"},
    "a trace": _COUNTED
    | {"dataset_path", "time_scale", "length_scale", "vocab_size"}
    | {"timed_trace_chunk_hash_size", "timed_trace_sec_multiplier"},
}
LOAD_FLAGS = set().union(*_FLAGS.values())


def build_workloads(options: BenchOptions) -> list[Workload]:
    path = options.dataset_path
    if options.workload:
        _check_flags(options, "--workload")
        return _built_in(options.workload)
    if path is None:
        _check_flags(options, "random prompts")
        name, requests = "random", _pace(_random_requests(options), options)
    elif _holds_prompts(path):
        _check_flags(options, "a file of prompts")
        name, requests = path.stem, _pace(_prompt_requests(path, options), options)
    else:
        _check_flags(options, "a trace")
        name, requests = path.stem, _trace_requests(path, options)
    return [Workload(name, [Lane(requests, options.max_concurrency)])]


def warm_up(workload: Workload, count: int) -> Workload:
    """Warm-up requests. They use the workload's route, but leave none of its prompts cached."""
    prompt = workload.requests[0].prompt
    if isinstance(prompt, Shape):
        prompt = Shape(32)
    else:
        prompt = "Hello!" if isinstance(prompt, str) else [{"role": "user", "content": "Hello!"}]
    request = Request(prompt, 8, ignore_eos=workload.requests[0].ignore_eos)
    return Workload("warm-up", [Lane([request] * count, num_clients=2)])


def given_flags(options: BenchOptions, names: set[str]) -> list[str]:
    """Those of the named options that differ from their defaults, as they are typed."""
    given = (
        name for name in sorted(names) if getattr(options, name) != getattr(BenchOptions, name)
    )
    return [f"--{name.replace('_', '-')}" for name in given]


def _check_flags(options: BenchOptions, kind: str) -> None:
    if flags := given_flags(options, LOAD_FLAGS - _FLAGS[kind]):
        raise SetupError(f"{flags[0]} does not go with {kind}.")
    if options.burstiness != 1 and options.request_rate == math.inf:
        raise SetupError("--burstiness needs --request-rate.")
    if options.prefix_repetition_num_prefixes > 1 and not options.random_prefix_len:
        raise SetupError("--prefix-repetition-num-prefixes needs --random-prefix-len.")


def _built_in(words: list[str]) -> list[Workload]:
    names: list[str] = []
    for name in " ".join(words).lower().replace(",", " ").split() or [""]:
        if name != "all" and name not in BUILT_IN:
            raise SetupError(f"No workload is named {name!r}. Choose {', '.join(BUILT_IN)} or all.")
        names += ALL if name == "all" else [name]
    return [Workload(name, BUILT_IN[name]) for name in names]


def _holds_prompts(path: Path) -> bool:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise SetupError(f"{path} can be read only once. Save it to a file first.")
    row = next(read_rows(path, INPUT_LENGTH + TEXT), None)
    return row is not None and (row.get(TEXT) is not None or not is_trace_row(row))


def _random_requests(options: BenchOptions) -> list[Request]:
    rng = random.Random(f"lengths {options.seed or 0}")
    prefix_len, ratio = options.random_prefix_len, options.random_range_ratio

    def vary(length: int) -> int:
        return rng.randint(max(1, round(length * (1 - ratio))), round(length * (1 + ratio)))

    requests = []
    for index in range(options.num_prompts or _NUM_RANDOM_PROMPTS):
        prefix = (index % options.prefix_repetition_num_prefixes, prefix_len)
        shape = Shape(prefix_len + vary(options.random_input_len), (prefix,))
        requests.append(Request(shape, vary(options.random_output_len)))
    return requests


def _prompt_requests(path: Path, options: BenchOptions) -> list[Request]:
    requests = []
    for prompt in read_prompts(path, limit=options.num_prompts):
        content = prompt.content
        if not options.skip_chat_template and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        elif options.skip_chat_template and not isinstance(content, str):
            raise SetupError(f"{path} holds messages, which --skip-chat-template cannot send.")
        output_len = options.custom_output_len or prompt.output_len or _CUSTOM_OUTPUT_LEN
        requests.append(Request(content, output_len, ignore_eos=options.ignore_eos))
    if not requests:
        raise SetupError(f"{path} has no prompts.")
    return list(islice(cycle(requests), options.num_prompts or len(requests)))


def _trace_requests(path: Path, options: BenchOptions) -> list[Request]:
    arrivals = read_trace(
        path,
        limit=options.num_prompts,
        time_scale=options.time_scale,
        length_scale=options.length_scale,
        block_size=options.timed_trace_chunk_hash_size,
        unit_s=options.timed_trace_sec_multiplier,
    )
    if (longest := max(arrival.prompt.length for arrival in arrivals)) > MAX_COUNT:
        raise SetupError(f"{path} would give a prompt of {longest:,} tokens. Lower --length-scale.")
    has_blocks = any(arrival.prompt.blocks for arrival in arrivals)
    if not has_blocks and (flags := given_flags(options, {"timed_trace_chunk_hash_size"})):
        raise SetupError(f"{flags[0]} does not go with a trace that has no hash_ids.")
    return [Request(arrival.prompt, arrival.output_len, arrival.at_s) for arrival in arrivals]


def _pace(requests: list[Request], options: BenchOptions) -> list[Request]:
    """Gaps from a gamma distribution, whose mean is 1 / rate at any burstiness."""
    if options.request_rate == math.inf:
        return requests
    rng, at_s, paced = random.Random(f"arrivals {options.seed or 0}"), 0.0, []
    for request in requests:
        paced.append(replace(request, at_s=at_s))
        at_s += rng.gammavariate(options.burstiness, 1) / options.burstiness / options.request_rate
    return paced
