"""The `baton` command. Slow imports wait inside the commands, so that --help is quick."""

import inspect
import os
import sys
from collections.abc import Callable, Collection
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, get_args, get_origin

import typer
from typer.core import TyperCommand

from baton.bench.options import Options, repeat_list_flags
from baton.errors import SetupError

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
    list[str] | None, typer.Option(metavar="URL", help="A prefill worker. Repeats.")
]
DecodeUrls = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="A decode worker. Repeats.")
]
Command = Callable[..., None]

_add_settings: dict[str, Callable[[], None]] = {}  # by command


class RoleName(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class _CommandWithLists(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, repeat_list_flags(args))


class _CommandWithPairs(TyperCommand):
    """`--lora-modules a=x b=y`, as vLLM takes it, and the flag repeated, as one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flag, others, pairs, is_inside = "--lora-modules", [], [], False
        for word in args:
            if word.partition("=")[0] == flag:
                pairs.append(word.partition("=")[2])
                is_inside = True
            elif is_inside and not word.startswith("-") and ("=" in word or not pairs[-1]):
                pairs.append(word)
            else:
                others.append(word)
                is_inside = False
        if value := "".join(f"{pair}\n" for pair in pairs if pair):
            return super().parse_args(ctx, [flag, value, *others])
        return super().parse_args(ctx, [*others, flag] if pairs else others)


def _with_settings(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each setting outside the named groups, as its **flags.

    Only the command that was chosen gets them, since their definition is slow to import.
    """

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]

        def add() -> None:
            from baton.settings.definition import Settings, group_of

            names = [n for n in Settings.model_fields if group_of(n) not in (None, *without)]
            _with_parameters([*own, *map(_parameter, names)])(command)

        _add_settings[command.__name__] = add
        return _with_parameters(own)(command)

    return decorate


def _with_parameters(parameters: Collection[inspect.Parameter]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        command.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    """Flags stay text, so that one definition checks them along with variables and YAML."""
    from baton.settings.definition import Settings, group_of

    field = Settings.model_fields[name]
    is_switch = field.annotation is bool
    notes = [field.description or ""]
    if get_origin(field.annotation) is Literal:
        notes.append(f"One of {', '.join(get_args(field.annotation))}.")
    if field.default is not None and not is_switch:
        notes.append(f"Default: {field.default}.")
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=" ".join(notes),
        metavar=None if is_switch else "VALUE",
        rich_help_panel=group_of(name),
    )
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _configure(
    process: str, flags: dict[str, Any], overrides: list[str] | None, file: Path | None
) -> "Configuration":
    from baton.launch.console import start_logging
    from baton.settings.sources import load_configuration

    start_logging(process)
    given = {name: str(value) for name, value in flags.items() if value not in (None, False)}
    return load_configuration(given, overrides or [], file, os.environ)


def _parse_urls(texts: list[str] | None) -> list[str]:
    from baton.transport.listener import parse_url

    try:
        return list(dict.fromkeys(map(parse_url, texts or [])))
    except ValueError as error:
        raise SetupError(str(error)) from error


@app.command(cls=_CommandWithPairs)
@_with_settings()
def serve(
    model: Model = None, config: ConfigFile = None, overrides: Overrides = None, **flags: Any
) -> None:
    """Run a gateway and its workers, and restart workers that die."""
    configuration = _configure("gateway", flags | {"model": model}, overrides, config)
    from baton.launch.process import run_process
    from baton.launch.serve import serve

    run_process(serve(configuration))


@app.command(cls=_CommandWithPairs)
@_with_settings(without=("Cluster",))
def worker(
    role: Annotated[RoleName, typer.Option(help="What the worker does.")],
    model: Model = None,
    prefill: PrefillUrls = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    **flags: Any,
) -> None:
    """Run one worker."""
    configuration = _configure(role, flags | {"model": model}, overrides, config)
    from baton.launch.process import run_process
    from baton.launch.standalone import run_worker

    run_process(run_worker(configuration.by_role[role.value], role.value, _parse_urls(prefill)))


@app.command(cls=_CommandWithPairs)
@_with_settings(without=("Cluster", "Compute"))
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


@app.command()
def status(
    url: Annotated[str, typer.Argument(help="A gateway or a worker.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None,
        typer.Option(envvar=["BATON_API_KEY", "BATON_ADMIN_KEY"], help="The API or admin key."),
    ] = None,
) -> None:
    """Show a table of the workers. Exits with 1 if one of them is unwell."""
    from baton.launch.status import print_status

    if not print_status(_parse_urls([url])[0], api_key):
        raise typer.Exit(1)


@app.command(cls=_CommandWithLists)
@_with_parameters(inspect.signature(Options).parameters.values())
def bench(**flags: Any) -> None:
    """Load any OpenAI-compatible server, and report its throughput and latencies."""
    from baton.bench.command import run_bench

    raise typer.Exit(run_bench(Options(**flags)))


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
    from baton.launch.process import print_error

    print_error(problem)
    sys.exit(status)


def main() -> None:
    usage_error: Any = typer.BadParameter.__base__  # It has no public name in every release.
    for name in _add_settings.keys() & sys.argv[1:]:
        _add_settings[name]()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="baton", standalone_mode=False))
    except SetupError as error:
        _fail(str(error), 1)
    except usage_error as error:
        _fail(error.format_message(), 2)
