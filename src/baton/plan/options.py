"""The flags of `baton plan`. It describes a load with those of `baton bench`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from baton.bench.options import DEFAULT_URL, panel

FROM_BENCH = (
    "api_key",
    "random_input_len",
    "random_output_len",
    "random_range_ratio",
    "random_prefix_len",
    "prefix_repetition_num_prefixes",
    "length_scale",
    "timed_trace_chunk_hash_size",
    "max_concurrency",
    "request_rate",
    "burstiness",
    "time_scale",
    "timed_trace_sec_multiplier",
    "goodput",
)

DEFAULT_MAX_WORKERS = 256

_server, _workers, _prompts, _report = map(panel, ("Server", "Workers", "Prompts", "Report"))


@dataclass(frozen=True)
class PlanOptions:
    url: Annotated[
        str | None, typer.Argument(help=f"A worker or gateway to measure. Default: {DEFAULT_URL}.")
    ] = None
    save_profile: Annotated[Path | None, _server("FILE", "Keep what was measured.")] = None
    profile: Annotated[Path | None, _server("FILE", "Use a saved profile, and no server.")] = None

    num_workers: Annotated[
        int | None,
        _workers(
            "N", "How many to split. Default: the fewest that serve the load.", min=1, max=1024
        ),
    ] = None
    attainment: Annotated[
        str, _workers("SHARE", "The share of requests that must meet the targets.")
    ] = "90%"
    max_workers: Annotated[
        int | None,
        _workers("N", f"The most to try. Default: {DEFAULT_MAX_WORKERS}.", min=1, max=1024),
    ] = None
    kv_bandwidth: Annotated[
        str, _workers("BYTES", "The KV that a prefill worker sends in a second.")
    ] = "1GB"
    overrides: Annotated[
        list[str] | None,
        _workers("[ROLE.]NAME=VALUE", "A capacity other than the measured one. Repeats.", "--set"),
    ] = None

    dataset_path: Annotated[Path | None, _prompts("FILE", "An Azure or Mooncake trace.")] = None
    num_prompts: Annotated[
        int | None,
        _prompts("N", "Requests. Default: the whole trace, or a minute's and at least 500.", min=1),
    ] = None

    exhaustive: Annotated[
        bool, _report(None, "Run every split on the whole load, however long.", "--exhaustive")
    ] = False
    cost_error: Annotated[
        str, _report("SHARE", "Also try step costs that are off by this much; 0 skips that.")
    ] = "27%"
    result_filename: Annotated[Path | None, _report("FILE", "Write the plan as JSON.")] = None
    jobs: Annotated[int | None, _report("N", "Processes; one a core.", min=1, max=1024)] = None
    plot: Annotated[Path | None, _report("FILE", "Draw the goodputs as PNG, SVG or PDF.")] = None
