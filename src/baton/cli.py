"""The `baton` command. Slow imports wait inside the commands, so that --help is quick."""

import os
import signal
import sys

from baton.launch import output

# The kernel drops a signal to PID 1, as in a container, unless it has a handler. This handler comes
# before the other imports, which take a while. A server replaces it once there is work to drain.
if os.getpid() == 1 or signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
    signal.signal(signal.SIGTERM, lambda signum, frame: output.flush_and_exit(128 + signum))

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from baton.bench.options import DEFAULT_URL, BenchOptions
from baton.errors import SetupError
from baton.flags import (
    CommandWithLists,
    CommandWithSettings,
    parameters_of,
    prepare_commands,
    with_parameters,
    with_settings,
)
from baton.plan.options import FROM_BENCH, PlanOptions

if TYPE_CHECKING:
    from baton.settings.sources import Configuration

app = typer.Typer(
    help="An OpenAI-compatible LLM server that runs prefill and decode on separate workers.",
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str | None, typer.Argument(help="A Hugging Face name or a folder.")]
ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in YAML.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="ROLE.NAME=VALUE", help="A setting for one role. Repeats."),
]
PrefillUrls = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="A prefill worker, or dns+http://NAME:PORT. Repeats."),
]
DecodeUrls = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="A decode worker, or dns+http://NAME:PORT. Repeats."),
]


class RoleName(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(metadata.version("baton-serve"))
        raise typer.Exit


@app.callback()
def _take_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _configure(
    process: str, flags: dict[str, Any], overrides: list[str] | None, file: Path | None
) -> "Configuration":
    from baton.launch.logs import start_logging
    from baton.settings.sources import load_configuration

    start_logging(process)
    given = {name: str(value) for name, value in flags.items() if value not in (None, False)}
    configuration = load_configuration(given, overrides or [], file, os.environ)
    start_logging(process, configuration.shared.log_level, configuration.shared.log_format)
    return configuration


def _parse_urls(texts: list[str] | None, *, takes_names: bool = True) -> list[str]:
    from baton.transport.listener import parse_url, parse_url_or_name

    try:
        return list(
            dict.fromkeys(map(parse_url_or_name if takes_names else parse_url, texts or []))
        )
    except ValueError as error:
        raise SetupError(str(error)) from error


@app.command(cls=CommandWithSettings)
@with_settings
def serve(
    model: Model = None, config: ConfigFile = None, overrides: Overrides = None, **flags: Any
) -> None:
    """Run a gateway and its workers, and restart workers that die."""
    configuration = _configure("gateway", flags | {"model": model}, overrides, config)
    from baton.launch.process import run_process
    from baton.launch.serve import serve

    run_process(serve(configuration))


@app.command(cls=CommandWithSettings)
@with_settings
def worker(
    role: Annotated[RoleName, typer.Option(help="What the worker does.")],
    model: Model = None,
    prefill: PrefillUrls = None,
    data_parallel_rank: Annotated[
        int, typer.Option(min=0, help="This worker's rank in a group that shares experts.")
    ] = 0,
    data_parallel_url: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A member of that group. Repeats, in the order of ranks."),
    ] = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    **flags: Any,
) -> None:
    """Run one worker."""
    configuration = _configure(role, flags | {"model": model}, overrides, config)
    from baton.host import Neighbours
    from baton.launch.process import run_process
    from baton.launch.standalone import run_worker

    urls = _parse_urls(data_parallel_url, takes_names=False)
    group = Neighbours(member=data_parallel_rank, member_urls=tuple(urls))
    settings = configuration.by_role[role.value]
    run_process(run_worker(settings, role.value, _parse_urls(prefill), group))


@app.command(cls=CommandWithSettings)
@with_settings
def gateway(
    model: Model = None,
    prefill: PrefillUrls = None,
    decode: DecodeUrls = None,
    config: ConfigFile = None,
    **flags: Any,
) -> None:
    """Run a gateway for workers that are started elsewhere."""
    configuration = _configure("gateway", flags | {"model": model}, None, config)
    from baton.launch.process import run_process
    from baton.launch.standalone import run_gateway

    prefill, decode = _parse_urls(prefill), _parse_urls(decode)
    run_process(run_gateway(configuration.shared, {"prefill": prefill, "decode": decode}))


@app.command(cls=CommandWithSettings)
@with_settings
def run_batch(
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="Requests, as JSON Lines.")
    ],
    output_file: Annotated[Path, typer.Option("--output-file", "-o", help="Their results.")],
    model: Model = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    **flags: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format. A rerun goes on where it stopped."""
    configuration = _configure("gateway", flags | {"model": model}, overrides, config)
    from baton.batch.command import run_batch
    from baton.launch.process import run_process

    run_process(run_batch(configuration, input_file, output_file))


@app.command()
def status(
    url: Annotated[str, typer.Argument(help="A gateway or a worker.")] = DEFAULT_URL,
    api_key: Annotated[
        str | None,
        typer.Option(envvar=["BATON_API_KEY", "BATON_ADMIN_KEY"], help="The API or admin key."),
    ] = None,
) -> None:
    """Show a table of the workers. Exits with 1 if one of them is unwell."""
    from baton.launch.status import print_status

    if not print_status(url, api_key):
        raise typer.Exit(1)


@app.command(cls=CommandWithLists)
@with_parameters(parameters_of(BenchOptions))
def bench(**flags: Any) -> None:
    """Load any OpenAI-compatible server, and report its throughput and latencies."""
    from baton.bench.command import run_bench

    raise typer.Exit(run_bench(BenchOptions(**flags)))


@app.command(cls=CommandWithLists)
@with_parameters(parameters_of(PlanOptions) + parameters_of(BenchOptions, FROM_BENCH))
def plan(**flags: Any) -> None:
    """Find how many workers a load needs, and their best split, within latency targets."""
    from baton.plan.command import run_plan

    load = BenchOptions(**{name: flags.pop(name) for name in FROM_BENCH})
    run_plan(PlanOptions(**flags), load)


@app.command()
def simulate(
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 300,
    first_seed: Annotated[int, typer.Option(min=0, help="Where to begin.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Replay this seed and print its trace.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes; one a core.")] = None,
) -> None:
    """Run whole clusters through random faults on a virtual clock, and check every promise."""
    from baton.sim.command import replay, sweep

    if not (sweep(range(first_seed, first_seed + seeds), jobs) if seed is None else replay(seed)):
        raise typer.Exit(1)


def _fail(problem: str, status: int) -> NoReturn:
    from baton.launch.logs import print_error

    print_error(problem)
    sys.exit(status)


def main() -> None:
    usage_error: Any = typer.BadParameter.__base__  # It has no public name in every release.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & would ignore it.
    output.replace_closed_streams()
    prepare_commands(sys.argv[1:])
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="baton", standalone_mode=False))
    except SetupError as error:
        _fail(str(error), 1)
    except usage_error as error:
        _fail(error.format_message(), 2)
    finally:
        output.flush()
