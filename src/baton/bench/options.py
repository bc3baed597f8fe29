"""The flags of `baton bench`. Most have the name that they have in `vllm bench serve`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_COUNT = 10_000_000  # of requests, or of tokens in one; the client keeps them in memory


def panel(title: str) -> Any:
    def option(metavar: str | None, help: str, *names: str, **details: Any) -> Any:
        if "min" in details:
            details["callback"] = _count
        return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=title, **details)

    return option


def _positive(value: float | None) -> float | None:
    """The value is bounded, so that no product of flags overflows."""
    if value is not None and not 1e-9 <= value <= 1e9:
        raise typer.BadParameter("it must be a number from 1e-9 to 1e9.")
    return value


def _count(value: int | None) -> int | None:
    if value is not None and value > MAX_COUNT:
        raise typer.BadParameter(f"it must be at most {MAX_COUNT:,}.")
    return value


def _text(value: str | Path | None) -> str | Path | None:
    """Refuse text that is not valid UTF-8 now, or saving the results would fail after the run."""
    try:
        (value.name if isinstance(value, Path) else value or "").encode()
    except UnicodeError as error:
        raise typer.BadParameter("it must be UTF-8.") from error
    return value


def _rate(value: float) -> float | None:
    return value if value == math.inf else _positive(value)


def _temperature(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a number, at least 0.")
    return value


def _ratio(value: float) -> float:
    if not 0 <= value < 1:
        raise typer.BadParameter("it must be at least 0 and below 1.")
    return value


_server, _prompts, _pace, _report = map(panel, ("Server", "Prompts", "Pace", "Report"))


@dataclass(frozen=True)
class BenchOptions:
    url: Annotated[str | None, typer.Argument(help=f"The server. Default: {DEFAULT_URL}.")] = None
    model: Annotated[
        str | None, _server("NAME", "Default: the first that it lists.", callback=_text)
    ] = None
    api_key: Annotated[str | None, _server("KEY", "Its key.", envvar="BATON_API_KEY")] = None
    temperature: Annotated[float, _server("T", "For sampling.", callback=_temperature)] = 0.0
    extra_body: Annotated[
        str | None, _server("JSON", "Fields to add to each request; null removes one.")
    ] = None
    request_timeout: Annotated[
        float, _server("SECONDS", "A request that takes longer fails.", callback=_positive)
    ] = 600.0

    workload: Annotated[
        list[str] | None,
        _prompts(
            "NAME...",
            "single, batch, long, prefix, interference, or all of those. For larger models, "
            "single-brief, batch-brief or long-brief.",
        ),
    ] = None
    dataset_path: Annotated[
        Path | None,
        _prompts("FILE", "Prompts in JSON Lines, or an Azure or Mooncake trace.", callback=_text),
    ] = None
    num_prompts: Annotated[
        int | None, _prompts("N", "Requests to send. Default: 32, or the whole file.", min=1)
    ] = None
    random_input_len: Annotated[int, _prompts("N", "Prompt tokens after the prefix.", min=1)] = 128
    random_output_len: Annotated[int, _prompts("N", "Tokens to generate.", min=1)] = 128
    random_range_ratio: Annotated[
        float, _prompts("R", "Both lengths vary by this fraction, up and down.", callback=_ratio)
    ] = 0.0
    random_prefix_len: Annotated[int, _prompts("N", "Tokens of shared prefix.", min=0)] = 0
    prefix_repetition_num_prefixes: Annotated[int, _prompts("N", "Different prefixes.", min=1)] = 1
    custom_output_len: Annotated[
        int | None,
        _prompts("N", "Most tokens for a file's prompts. Default: each line's, or 256.", min=1),
    ] = None
    ignore_eos: Annotated[
        bool, _prompts(None, "Generate all those tokens, as random prompts do.", "--ignore-eos")
    ] = False
    skip_chat_template: Annotated[
        bool, _prompts(None, "Send a file's prompts to /v1/completions.", "--skip-chat-template")
    ] = False
    length_scale: Annotated[
        float, _prompts("X", "Multiplies a trace's lengths.", callback=_positive)
    ] = 1.0
    timed_trace_chunk_hash_size: Annotated[
        int, _prompts("N", "Tokens that one of a trace's hash ids stands for.", min=1)
    ] = 512
    vocab_size: Annotated[int, _prompts("N", "Random token ids stay below this.", min=2)] = 30000
    seed: Annotated[
        int | None, _prompts("N", "Repeats a run's token ids too, which caches will notice.")
    ] = None

    max_concurrency: Annotated[
        int | None, _pace("N", "Most requests in flight. Alone, it makes a closed loop.", min=1)
    ] = None
    request_rate: Annotated[
        float, _pace("RATE", "Requests a second, at random times.", callback=_rate)
    ] = math.inf
    burstiness: Annotated[
        float, _pace("X", "1 is a Poisson process; less is burstier.", callback=_positive)
    ] = 1.0
    time_scale: Annotated[
        float, _pace("X", "Multiplies a trace's times: 2 halves its rate.", callback=_positive)
    ] = 1.0
    timed_trace_sec_multiplier: Annotated[
        float | None,
        _pace("X", "Seconds in a unit of timestamp. Default: 0.001 in JSON.", callback=_positive),
    ] = None
    num_warmups: Annotated[int, _pace("N", "Short requests that go first, uncounted.", min=0)] = 2

    goodput: Annotated[
        list[str] | None, _report("NAME:MS...", "Latency targets, of ttft, tpot, itl and e2el.")
    ] = None
    label: Annotated[
        str | None,
        _report(
            "TEXT", "The server's name in tables and plots. Repeats share one.", callback=_text
        ),
    ] = None
    result_filename: Annotated[
        Path | None, _report("FILE", "Write the results as JSON.", callback=_text)
    ] = None
    result_dir: Annotated[
        Path | None, _report("DIR", "Write them to a new file in this folder.")
    ] = None
    compare: Annotated[
        list[Path] | None,
        _report("PATH...", "Send nothing; show the medians of saved files or folders."),
    ] = None
    plot: Annotated[Path | None, _report("FILE", "Draw the results as PNG, SVG or PDF.")] = None
