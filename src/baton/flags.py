"""Gives commands their flags, from the settings' definition or from a dataclass."""

import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

Command = Callable[..., None]

_LIST_FLAGS = ("--workload", "--goodput", "--compare")
_add_settings: dict[str, Callable[[], None]] = {}  # by command


class CommandWithLists(TyperCommand):
    """`--goodput a b` as `--goodput a --goodput b`, the only form that the parser knows."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-") or "://" in word:
                flag = word if word in _LIST_FLAGS else None
            elif flag and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


class CommandWithSettings(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from baton.command_line import tidy

        options = (param for param in self.get_params(ctx) if isinstance(param, TyperOption))
        takes_value = {flag: not option.is_flag for option in options for flag in option.opts}
        try:
            words = tidy(args, takes_value)
        except ValueError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, words)


def with_settings(command: Command) -> Command:
    """Give a command a flag for each setting that it reads, as its **flags.

    Only the command that was chosen gets them, since their definition is slow to import.
    """
    own = list(inspect.signature(command).parameters.values())[:-1]

    def add() -> None:
        from baton.settings import vllm
        from baton.settings.definition import names_for

        names = [*names_for(command.__name__), *vllm.SWITCHES, *vllm.WITH_VALUE]
        with_parameters([*own, *map(_parameter, names)])(command)

    _add_settings[command.__name__.replace("_", "-")] = add
    return with_parameters(own)(command)


def with_parameters(parameters: Collection[inspect.Parameter]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        command.__signature__ = inspect.Signature(list(parameters))  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    """Flags stay text, so that one definition checks them along with variables and YAML."""
    from baton.settings.definition import Settings, describe, flag_of, group_of, show_default
    from baton.settings.vllm import SWITCHES

    if field := Settings.model_fields.get(name):
        is_switch = field.annotation is bool
        default = "" if field.default is None or is_switch else f" Default: {show_default(name)}."
        option = typer.Option(
            flag_of(name),
            help=describe(name) + default,
            metavar=None if is_switch else "VALUE",
            rich_help_panel=group_of(name),
        )
    else:
        is_switch, option = name in SWITCHES, typer.Option(flag_of(name), hidden=True)
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def parameters_of(options: type, names: Collection[str] | None = None) -> list[inspect.Parameter]:
    found = inspect.signature(options).parameters
    return [found[name] for name in names or found]


def prepare_commands(words: list[str]) -> None:
    """Adds the settings' flags to the command that `words` names. Call this before parsing."""
    for name in _add_settings.keys() & words:
        _add_settings[name]()
