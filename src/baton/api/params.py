"""The generation parameters that all dialects share, under vLLM's names. All are bounded."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from baton.api.body import Body, FieldError

MAX_CHOICES = 128  # n
MAX_GENERATIONS = 1024  # n times the prompts
MAX_TOTAL_TOKENS = 1 << 21  # n times the prompts' tokens; with echo, times (logprobs + 1)
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias and in stop_token_ids

# JSON has one type of number, and some clients write 100 as 100.0.
WHOLE = BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), WHOLE]
NumTokens = Annotated[int, Field(ge=0, lt=2**63), WHOLE]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Prompt = str | list[int]

# Parameters of other servers that would change the answer. Each maps to its harmless values.
_UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [] for name in ("audio", "prompt_embeds", "web_search_options")},
    **{name: [] for name in ("input_ids", "repetition_detection", "thinking_token_budget")},
    **{name: [{}] for name in ("custom_params", "vllm_xargs")},
    **{name: [[]] for name in ("bad_words", "documents", "functions", "logits_processors")},
    **{name: [""] for name in ("chat_template", "custom_logit_processor", "lora_path", "suffix")},
    **{name: [""] for name in ("guided_whitespace_pattern", "stop_regex", "structural_tag")},
    **{name: [False] for name in ("return_hidden_states", "use_beam_search")},
    "function_call": ["none", "auto"],
    "length_penalty": [1],
    "logprob_token_ids": [[]],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}

# vLLM's older names for the fields of structured_outputs, and those of llama.cpp and SGLang.
_STRUCTURED = {f"guided_{name}": name for name in ("choice", "grammar", "json", "regex")}
_STRUCTURED |= {"grammar": "grammar", "ebnf": "grammar", "json_schema": "json", "regex": "regex"}


def _read_stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [s for s in stops if s != ""] if isinstance(stops, list) else stops


Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(_read_stops),
]


class JsonSchema(Body):
    name: str = ""
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class ResponseFormat(JsonSchema):
    """Chat completions have the schema under `json_schema`. Other APIs have it beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_schema: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name in ("disable_additional_properties", "structural_tag", "whitespace_pattern"):
            if isinstance(data, dict) and data.get(name):
                raise FieldError(f"structured_outputs.{name}", "this parameter is not supported")
        return data


class KvTransferParams(Body):
    """vllm-router marks its prefill request with this, and copies the reply's value to decode."""

    do_remote_decode: bool = False
    baton_ticket: Annotated[str, Field(max_length=4096)] | None = None


@dataclass(frozen=True)
class RouterHints:
    """What an external router has added to a request. `server/external_router.py` acts on it."""

    do_remote_decode: bool
    ticket: str | None
    bootstrap_host: Any
    bootstrap_port: Any
    bootstrap_room: str | None


class GenerationParams(Body):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), WHOLE] = 1
    stream: bool = False
    max_tokens: NumTokens | None = None
    min_tokens: NumTokens = 0
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**63), WHOLE] | None = None
    min_p: Fraction | None = None
    seed: Int64 | None = Field(None, validation_alias=AliasChoices("seed", "sampling_seed"))
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")],
            Annotated[float, Field(ge=-100, le=100)],
        ],
        Field(max_length=MAX_LISTED_TOKENS),
    ] = {}
    stop: Stops = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_LISTED_TOKENS)] = []
    allowed_token_ids: Annotated[list[int], Field(min_length=1, fail_fast=True)] | None = None
    include_stop_str_in_output: bool = Field(
        False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # None means true for prompts and false for chats.
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**63), WHOLE] | None = None
    priority: Int64 = 0
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    kv_transfer_params: KvTransferParams = KvTransferParams()
    # sglang-router sets these three, as lists if there are several choices.
    bootstrap_host: Any = None
    bootstrap_port: Any = None
    bootstrap_room: Any = None

    OTHER_NAMES = (*_UNSUPPORTED, *_STRUCTURED, "best_of")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in (_UNSUPPORTED | {"best_of": [data.get("n") or 1]}).items():
            if data.get(name) is not None and data[name] not in harmless:
                raise FieldError(name, "this parameter is not supported")
        return data

    @model_validator(mode="before")
    @classmethod
    def _read_other_constraints(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, own in _STRUCTURED.items():
            if data.get(name) not in (None, ""):
                if data.get("structured_outputs"):
                    raise FieldError(name, "give only one constraint on the output")
                data = data | {"structured_outputs": {own: data[name]}}
        return data

    @property
    def router_hints(self) -> RouterHints:
        sent = (self.bootstrap_host, self.bootstrap_port, self.bootstrap_room)
        host, port, room = (v[0] if isinstance(v, list) and v else v for v in sent)
        room = str(room) if isinstance(room, int) and room.bit_length() <= 64 else None
        transfer = self.kv_transfer_params
        return RouterHints(transfer.do_remote_decode, transfer.baton_ticket, host, port, room)
