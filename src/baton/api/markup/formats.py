"""The reasoning and tool-call markup of each family. A new family is one more row.

The strings are written as the model writes them. When they are read, white space around their tags
may differ. `{name}`, `{key}`, `{index}` and `{is_string}` stand for what varies.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar


@dataclass(frozen=True)
class Literals:
    """Arguments whose values show their types, as in JSON or in Python."""

    open: str
    key: str
    separator: str
    close: str
    quote: str | None = None  # The delimiter of raw strings; None for JSON strings.


@dataclass(frozen=True)
class Tags:
    """Arguments whose values are bare text between tags. The tool's schema gives their types."""

    key: str
    end: str
    separator: str = "\n"  # after each argument
    padding: str = ""  # on both sides of a value


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written as: begin, head, arguments, tail, separator, head, ..., tail, end.

    A head without `{name}` is followed by an envelope: a JSON object with the name and arguments.
    """

    sign: str  # a regular expression that finds the format in a chat template
    begin: str = ""
    heads: tuple[str, ...]  # They all start with the same tag, unless there is a `begin`.
    variants: tuple[str, ...] = ()  # other heads to parse; Baton never writes them
    arguments: Literals | Tags | None = None  # None is a JSON object.
    tail: str = ""
    separator: str = ""
    end: str = ""
    is_listed: bool = False  # The envelopes stand together in a JSON list.
    arguments_key: str = "arguments"  # in an envelope
    may_be_bare: bool = False  # A reply may start with envelopes that have no head.
    stop_token: str | None = None  # the token that ends a turn of tool calls
    # What the chat template needs of past calls:
    id_length: int | None = None
    id_form: str | None = None
    one_call_a_message: bool = False

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.begin,) if self.begin else (*self.heads, *self.variants)

    @property
    def markers(self) -> tuple[str, ...]:
        arguments = vars(self.arguments).values() if self.arguments else ()
        own = (self.begin, *self.heads, *self.variants, self.tail, self.end)
        return tuple(filter(None, (*own, *arguments)))


@dataclass(frozen=True)
class ReasoningFormat:
    sign: str
    opener: str
    closer: str
    after: str = ""  # the text that follows the closer
    answer: str = ""  # the marker before the answer, with or without reasoning
    # Framing markers are dropped wherever they stand, and reasoning may follow them.
    framing: tuple[str, ...] = ()
    wrapper: tuple[str, str] | None = None  # the tags around an answer that follows reasoning
    history_key: str | None = None  # where the chat template wants past reasoning, if elsewhere

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *(self.wrapper or ()))


def _dsml(section: str) -> ToolFormat:
    return ToolFormat(
        sign=f"(?s)｜DSML｜.*{section}>",
        begin=f"<｜DSML｜{section}>\n",
        heads=('<｜DSML｜invoke name="{name}">\n',),
        arguments=Tags(
            '<｜DSML｜parameter name="{key}" string="{is_string}">', "</｜DSML｜parameter>"
        ),
        tail="</｜DSML｜invoke>",
        separator="\n",
        end=f"\n</｜DSML｜{section}>",
    )


_DEEPSEEK_V3 = ToolFormat(
    sign="(?s)<｜tool▁sep｜>.*```json",
    begin="<｜tool▁calls▁begin｜>",
    heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    end="<｜tool▁calls▁end｜>",
)
_GLM = ToolFormat(
    sign="<arg_key>",
    heads=("<tool_call>{name}",),
    arguments=Tags("<arg_key>{key}</arg_key><arg_value>", "</arg_value>", ""),
    tail="</tool_call>",
)
_HARMONY_HEADS = tuple(
    head.replace("TYPE", kind)
    for head in (
        "<|channel|>commentary to=functions.{name}TYPE<|message|>",
        "<|channel|>analysis to=functions.{name}TYPE<|message|>",
        " to=functions.{name}<|channel|>commentaryTYPE<|message|>",
    )
    for kind in ("", " <|constrain|>json", " json", " code")
)

# Order matters: a chat template gets the first format whose `sign` matches it.
TOOL_FORMATS = {
    "mistral": ToolFormat(
        sign=r"\[TOOL_CALLS\]",
        heads=(
            "[TOOL_CALLS]",
            "[TOOL_CALLS]{name}[ARGS]",
            "[TOOL_CALLS]{name}[CALL_ID]{index}[ARGS]",
        ),
        variants=("[TOOL_CALLS]{name}",),
        is_listed=True,
        id_length=9,
    ),
    "openai": ToolFormat(
        sign=r"<\|channel\|>",
        heads=_HARMONY_HEADS[1:2],
        variants=_HARMONY_HEADS,
        separator="<|call|><|start|>assistant",
        stop_token="<|call|>",
        one_call_a_message=True,
    ),
    "gemma4": ToolFormat(
        sign=r"<\|tool_call>",
        heads=("<|tool_call>call:{name}",),
        arguments=Literals("{", "{key}:", ",", "}", quote='<|"|>'),
        tail="<tool_call|>",
        stop_token="<|tool_response>",
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": replace(
        _DEEPSEEK_V3,
        sign="<｜tool▁sep｜>",
        heads=("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
        tail="<｜tool▁call▁end｜>",
        separator="",
    ),
    "kimi_k2": ToolFormat(
        sign=r"<\|tool_call_begin\|>",
        begin="<|tool_calls_section_begin|>",
        heads=("<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",),
        variants=("<|tool_call_begin|>{name}:{index}<|tool_call_argument_begin|>",),
        tail="<|tool_call_end|>",
        end="<|tool_calls_section_end|>",
        id_form="functions.{name}:{index}",
    ),
    "minimax_m2": ToolFormat(
        sign="<minimax:tool_call>",
        begin="<minimax:tool_call>\n",
        heads=('<invoke name="{name}">\n',),
        arguments=Tags('<parameter name="{key}">', "</parameter>"),
        tail="</invoke>",
        separator="\n",
        end="\n</minimax:tool_call>",
    ),
    "glm45": replace(
        _GLM,
        sign="</arg_key>\n",
        heads=("<tool_call>{name}\n",),
        arguments=Tags("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
        separator="\n",
    ),
    "glm47": _GLM,
    "qwen3_coder": ToolFormat(
        sign="<parameter=",
        heads=("<tool_call>\n<function={name}>\n",),
        variants=("<function={name}>", "<tool_call>"),
        arguments=Tags("<parameter={key}>", "</parameter>", padding="\n"),
        tail="</function>\n</tool_call>",
        separator="\n",
    ),
    "lfm2": ToolFormat(
        sign=r"<\|tool_(call|list)_start\|>|List of tools: \[",
        begin="<|tool_call_start|>[",
        heads=("{name}",),
        variants=("",),
        arguments=Literals("(", "{key}=", ", ", ")"),
        separator=", ",
        end="]<|tool_call_end|>",
    ),
    "granite": ToolFormat(
        sign=r"<\|tool_call\|>", heads=("<|tool_call|>",), variants=("<tool_call>",), is_listed=True
    ),
    "nemotron": ToolFormat(
        sign="<TOOLCALL>", heads=("<TOOLCALL>",), tail="</TOOLCALL>", is_listed=True
    ),
    "hermes": ToolFormat(
        sign="<tool_call>",
        heads=("<tool_call>\n",),
        variants=("<tool_call>{name}",),
        tail="\n</tool_call>",
        separator="\n",
    ),
    "llama3_json": ToolFormat(
        sign=r"(?s)\A(?=.*<\|start_header_id\|>).*tools",
        heads=("<|python_tag|>",),
        arguments_key="parameters",
        may_be_bare=True,
        one_call_a_message=True,
    ),
}

FORCED = ToolFormat(sign="", heads=(), is_listed=True, may_be_bare=True)
"""The format of required calls: a grammar makes every model write them as a JSON list."""

REASONING_FORMATS = {
    "openai_gptoss": ReasoningFormat(
        r"<\|channel\|>analysis",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        framing=(
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>{index}<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
        ),
        history_key="thinking",
    ),
    "gemma4": ReasoningFormat(r"<\|channel>thought", "<|channel>thought\n", "<channel|>"),
    "mistral": ReasoningFormat(r"\[THINK\]", "[THINK]", "[/THINK]"),
    "granite": ReasoningFormat(
        "<response></response>", "<think>", "</think>", wrapper=("<response>", "</response>")
    ),
    "qwen3": ReasoningFormat("</?think>", "<think>", "</think>"),
}

_Format = TypeVar("_Format", ToolFormat, ReasoningFormat)


def guess_format(formats: Mapping[str, _Format], template: str) -> _Format | None:
    return next((form for form in formats.values() if re.search(form.sign, template)), None)
