"""Every setting: its name, type, default and help. Flags, variables and YAML derive from this."""

import json
import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

from baton.core.protocol.limits import Timeouts

Count = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Key = Annotated[str, Field(min_length=1)]  # An unset shell variable must not open the server.
DType = Literal["auto", "bfloat16", "float16", "float32"]
ToolParser = Literal[
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "hermes",
    "kimi_k2",
    "lfm2",
    "llama3_json",
    "minimax_m2",
    "mistral",
    "nemotron",
    "openai",
    "qwen3_coder",
]
ReasoningParser = Literal["auto", "none", "gemma4", "granite", "mistral", "openai_gptoss", "qwen3"]


def _check_device(name: str) -> str:
    kind, colon, index = name.partition(":")
    if name not in ("auto", "cpu") and (kind != "cuda" or (colon and not index.isdecimal())):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return name


def _split_pairs(value: object) -> object:
    """A line each, as flags and YAML's lists give them; or on one line, with commas between."""
    if not isinstance(value, str):
        return value
    paths: dict[str, str] = {}
    separator = r"\n" if "\n" in value else r",(?=[^,=]*=)|,\s*$"
    for pair in filter(str.strip, re.split(separator, value)):
        name, _, path = map(str.strip, pair.partition("="))
        if not (name and path):
            raise ValueError("should be NAME=PATH")
        if paths.setdefault(name, path) != path:
            raise ValueError(f"{name} has two paths")
    return paths


def _split_origins(value: object) -> object:
    """As vLLM's JSON list, or with commas or white space between them."""
    if not isinstance(value, str):
        return value
    origins = json.loads(value) if value.lstrip().startswith("[") else re.findall(r"[^\s,]+", value)
    origins = [str(origin).lower().removesuffix("/") for origin in origins]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*]+", origin) for origin in origins):
        raise ValueError("each should be * or like https://example.com:8080, without a path")
    return origins


def _setting(group: str, default: object, description: str) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group})


_GATEWAY_GROUPS = ("Serving", "Model", "Observing", "Checking")
_GATEWAY_NAMES = (
    *("auto_balance", "max_model_len", "max_queued_requests"),
    *("queue_timeout", "request_timeout", "peer_timeout", "shutdown_timeout"),
    *("update_timeout", "load_timeout"),
)

# Peers compare the first five. The gateway enforces the others too, so no role could lift them.
_COMMON = (
    *("kv_transport", "dtype", "quantization", "kv_cache_dtype", "deterministic"),
    *("queue_timeout", "request_timeout", "update_timeout", "load_timeout"),
)

PAIRS = "lora_modules"
LISTS = ("served_model_name", "allowed_origins")
"""These settings have several values, which reach them with a line for each."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    model: str = Field(
        min_length=1,
        description="A Hugging Face name, a folder, a GGUF file, or REPO:QUANT for one on the hub.",
    )

    host: str = _setting("Serving", "127.0.0.1", "The address to listen on.")
    port: Annotated[int, Field(ge=0, le=65535)] = _setting(
        "Serving", 8000, "The port to listen on; 0 takes a free one."
    )
    served_model_name: str | None = _setting(
        "Serving",
        None,
        "The model's names in the API, of which replies give the first; by default, MODEL.",
    )
    allowed_origins: Annotated[tuple[str, ...] | None, BeforeValidator(_split_origins)] = _setting(
        "Serving", None, "The origins of web pages that may call the API (CORS), or * for all."
    )
    sse_keepalive_interval: Annotated[float, Field(ge=0, le=1e9)] = _setting(
        "Serving", 15, "Seconds until a silent stream gets a comment; 0 turns that off."
    )
    stream_tool_arguments: bool = _setting(
        "Serving", False, "Stream the tool calls of chat completions in pieces, instead of whole."
    )
    disable_event_ids: bool = _setting(
        "Serving", False, "Leave the `id:` lines out of streams, which then cannot be continued."
    )
    api_key: Key | None = _setting("Serving", None, "The bearer token that clients must send.")
    admin_key: Key | None = _setting(
        "Serving", None, "The bearer token for operator routes; by default, the API key."
    )
    cluster_secret: Key | None = _setting(
        "Serving", None, "Shared by a gateway and its workers; `serve` draws one if there is none."
    )

    num_prefill: CountOrZero = _setting("Cluster", 1, "Prefill workers; 0 turns the split off.")
    num_decode: Count = _setting("Cluster", 1, "Decode workers.")
    auto_balance: bool = _setting(
        "Cluster", False, "Move workers between prefill and decode as the load changes."
    )
    distributed_executor_backend: Literal["mp", "ray"] = _setting(
        "Cluster", "mp", "Where workers and ranks run: on this machine, or over a Ray cluster."
    )

    revision: str | None = _setting("Model", None, "A branch, tag or commit on the hub.")
    lora_modules: Annotated[dict[str, str] | None, BeforeValidator(_split_pairs)] = _setting(
        "Model", None, "LoRA adapters to serve, each as NAME=PATH."
    )
    chat_template: str | None = _setting(
        "Model", None, "A Jinja file to use in place of the model's chat template."
    )
    generation_config: Annotated[str, Field(min_length=1)] = _setting(
        "Model",
        "auto",
        "Sampling defaults: auto takes the model's, vllm takes none, and a path names a "
        "generation_config.json or its folder.",
    )
    tool_call_parser: ToolParser = _setting(
        "Model", "auto", "How the model writes tool calls; auto tells from its chat template."
    )
    reasoning_parser: ReasoningParser = _setting(
        "Model", "auto", "How the model marks its reasoning; auto tells from its chat template."
    )

    device: Annotated[str, AfterValidator(_check_device)] = _setting(
        "Compute", "auto", "cpu, cuda or cuda:N; auto takes a GPU that torch can use."
    )
    kernels: Literal["auto", "cpu", "cuda", "reference"] = _setting(
        "Compute", "auto", "The back end; auto takes the device's own."
    )
    dtype: DType = _setting(
        "Compute",
        "auto",
        "The dtype of dense weights; auto is the checkpoint's, but at most 16 bits on a GPU.",
    )
    quantization: Literal["int8", "int4"] | None = _setting(
        "Compute", None, "Quantize 16-bit weights at load. A quantized checkpoint needs no flag."
    )
    kv_cache_dtype: Literal[DType, "int8"] = _setting(
        "Compute",
        "auto",
        "The KV cache's dtype; auto is float16 on a CPU and the weights' dtype on a GPU.",
    )
    deterministic: bool = _setting(
        "Compute",
        False,
        "On a GPU, give the same bits whatever else runs, at some cost in speed. The CPU kernels "
        "always do.",
    )
    threads: Annotated[int, Field(ge=1, le=1024)] | None = _setting(
        "Compute",
        None,
        "A fixed number of CPU threads for each worker or rank. Without it, the workers of "
        "`baton serve` lend each other idle cores.",
    )
    weight_cache_dir: str | None = _setting(
        "Compute",
        None,
        "Where CPU workers keep the packed weights that they share; by default "
        "~/.cache/baton/weights.",
    )
    weight_cache_size: ByteSize = _setting(
        "Compute", ByteSize(64 << 30), "The disk space for packed weights; 0 turns sharing off."
    )
    checkpoint_cache_size: ByteSize = _setting(
        "Compute",
        ByteSize(64 << 30),
        "The disk space for copies of local checkpoints in --weight-cache-dir, from which a worker "
        "restarts if the originals change; 0 keeps none.",
    )
    workers_per_device: Count = _setting(
        "Compute", 1, "How many workers share the device's cores and memory; `serve` counts them."
    )

    max_model_len: Annotated[int, Field(ge=2, lt=2**31)] | None = _setting(
        "Capacity",
        None,
        "The most tokens of prompt and output; by default the model's limit, or what the KV pool "
        "holds.",
    )
    max_num_seqs: Annotated[int, Field(ge=1, le=65536)] | None = _setting(
        "Capacity", None, "Requests running at once; by default 64 on a CPU and 256 on a GPU."
    )
    max_num_batched_tokens: Count | None = _setting(
        "Capacity", None, "Tokens in one step; by default 512 on a CPU and 8,192 on a GPU."
    )
    block_size: Annotated[int, Field(ge=1, le=1024)] = _setting(
        "Capacity", 16, "Tokens in a KV block."
    )
    kv_cache_memory: Annotated[ByteSize, Field(gt=0)] | None = _setting(
        "Capacity", None, "The size of the KV pool of each worker, or of each rank, such as 2GiB."
    )
    num_kv_blocks: Count | None = _setting(
        "Capacity", None, "The size of the KV pool in blocks; wins over --kv-cache-memory."
    )
    worker_memory: Annotated[ByteSize, Field(gt=0)] | None = _setting(
        "Capacity", None, "Host memory for each worker with all its ranks; by default, its share."
    )
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = _setting(
        "Capacity", 0.9, "The fraction of a GPU's memory that the workers on it use together."
    )
    max_inflight_loads: Annotated[int, Field(ge=1, le=65536)] = _setting(
        "Capacity", 16, "Handoffs and restores from host memory that a worker runs at once."
    )
    max_queued_requests: Count = _setting(
        "Capacity", 1024, "Requests that may wait at one worker; more get a 429."
    )

    min_remote_tokens: Count = _setting(
        "Handoff",
        64,
        "A prompt with fewer uncached tokens than this is computed by its decode worker.",
    )
    kv_transport: Literal["tcp", "nixl"] = _setting(
        "Handoff", "tcp", "What carries KV between workers."
    )

    queue_timeout: Seconds = _setting("Deadlines", 600, "Seconds to wait for admission or for KV.")
    request_timeout: Seconds = _setting("Deadlines", 3600, "Seconds for a whole request.")
    peer_timeout: Seconds = _setting("Deadlines", 5, "Seconds until a silent peer counts as dead.")
    step_timeout: Seconds = _setting("Deadlines", 60, "Seconds until a step counts as stuck.")
    shutdown_timeout: Seconds = _setting(
        "Deadlines", 30, "Seconds that requests get to finish after SIGTERM."
    )
    update_timeout: Seconds = _setting(
        "Deadlines", 300, "Seconds that a worker's requests get to finish before new weights load."
    )
    load_timeout: Seconds = _setting(
        "Deadlines", 900, "Seconds to check new weights, to load them, or to start an added worker."
    )

    target_itl_ms: Annotated[float, Field(gt=0, le=1e9)] | None = _setting(
        "Speed",
        None,
        "Size steps so that streams get a token this often, and compute prompts in the spare time. "
        "By default, prompts may double the time between two tokens, or stretch it to 50 ms.",
    )
    speculative_method: Literal["auto", "ngram", "draft_model", "eagle3", "mtp"] = _setting(
        "Speed",
        "auto",
        "How drafts are made; auto picks eagle3 or draft_model from --speculative-model, and ngram "
        "without one.",
    )
    speculative_tokens: Annotated[int, Field(ge=0, le=15)] | None = _setting(
        "Speed", None, "The most drafts for a request in a step; 4 if a method or a model is given."
    )
    speculative_model: Annotated[str, Field(min_length=1)] | None = _setting(
        "Speed", None, "A smaller model that drafts, or an EAGLE-3 drafter."
    )

    snapshot_interval: Count | None = _setting(
        "Speed",
        None,
        "Tokens between snapshots of a model's recurrent state, for the prefix cache.",
    )
    kv_offload_memory: Annotated[ByteSize, Field(ge=0)] | None = _setting(
        "Speed",
        None,
        "Host memory for each worker, such as 8GiB, for prefixes evicted from its KV pool.",
    )

    tensor_parallel_size: Annotated[int, Field(ge=1, le=1024)] = _setting(
        "Scale", 1, "The number of ranks among which a worker splits each layer."
    )
    pipeline_parallel_size: Annotated[int, Field(ge=1, le=1024)] = _setting(
        "Scale", 1, "The number of pipeline stages among which a worker divides the layers."
    )
    data_parallel_size: Annotated[int, Field(ge=1, le=1024)] = _setting(
        "Scale", 1, "Run this many copies of each worker, each with its own requests and KV pool."
    )
    enable_expert_parallel: bool = _setting(
        "Scale",
        False,
        "Divide the experts among the data-parallel workers, which then run in lockstep.",
    )
    max_loras: Annotated[int, Field(ge=1, le=1024)] = _setting(
        "Scale", 4, "LoRA adapters that a worker runs at once; requests for others wait."
    )

    log_level: Literal["debug", "info", "warning", "error"] = _setting(
        "Observing", "info", "The lowest level that is logged."
    )
    log_format: Literal["text", "json"] = _setting("Observing", "text", "The format of log lines.")
    otlp_traces_endpoint: Annotated[str, Field(min_length=1)] | None = _setting(
        "Observing",
        None,
        "Where OpenTelemetry traces go: grpc://HOST:4317, or http://HOST:4318/v1/traces.",
    )

    check_invariants: bool = _setting(
        "Checking", False, "Audit the bookkeeping of requests and memory after every event (slow)."
    )

    @property
    def served_names(self) -> list[str]:
        return list(filter(None, (self.served_model_name or "").split("\n"))) or [self.model]

    @property
    def origin(self) -> str:
        """Workers with the same origin keep the same version of the weights."""
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def num_members(self) -> int:
        """The size of the group that shares experts. An ordinary worker is a group of one."""
        return self.data_parallel_size if self.enable_expert_parallel else 1

    @property
    def max_drafts(self) -> int:
        if self.speculative_tokens is None:
            return 4 if self.speculative_model or self.speculative_method != "auto" else 0
        return self.speculative_tokens

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts(
            queue_s=self.queue_timeout,
            request_s=self.request_timeout,
            peer_s=self.peer_timeout,
            step_s=self.step_timeout,
            shutdown_s=self.shutdown_timeout,
            update_s=self.update_timeout,
            load_s=self.load_timeout,
        )


def names_for(command: str) -> list[str]:
    """The settings that a command reads, and so has flags for."""
    names = [name for name in Settings.model_fields if name != "model"]
    if command == "gateway":
        return [n for n in names if group_of(n) in _GATEWAY_GROUPS or n in _GATEWAY_NAMES]
    return [name for name in names if command != "worker" or group_of(name) != "Cluster"]


def may_differ_by_role(name: str) -> bool:
    return (
        group_of(name) not in (None, "Serving", "Cluster", "Model", "Observing")
        and name not in _COMMON
    )


def flag_of(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"


def choices_of(name: str) -> tuple[str, ...]:
    annotation = Settings.model_fields[name].annotation
    kinds = (annotation, *get_args(annotation))  # The second is for a choice that may be None.
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def show_default(name: str) -> str:
    default = Settings.model_fields[name].default
    return (
        default.human_readable().replace(".0", "")
        if isinstance(default, ByteSize)
        else str(default)
    )


def describe(name: str) -> str:
    text, choices = Settings.model_fields[name].description or "", choices_of(name)
    return f"{text} One of {', '.join(choices)}." if choices else text


def group_of(name: str) -> str | None:
    extra = Settings.model_fields[name].json_schema_extra
    return str(extra["group"]) if isinstance(extra, dict) else None
