"""/metrics, under vLLM's names wherever vLLM has one."""

import time
from collections.abc import Iterable, Iterator

from aiohttp import web
from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from baton.core.protocol.events import StreamEnded
from baton.core.protocol.messages import Generation, Inspect, Reason
from baton.core.protocol.state import Phase, WorkerState
from baton.core.router.placement import Stream
from baton.server.activity import Activity
from baton.server.router_shell import RouterShell

_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5]
_SECONDS += [7.5, 10, 20, 40, 80, 160, 640, 2560]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_RESULTS = {True: "success", False: "failure"}

_COUNTERS = {
    "vllm:prompt_tokens": "Prompt tokens of the requests that ran.",
    "vllm:generation_tokens": "Tokens generated.",
    "vllm:prefix_cache_queries": "Prompt tokens looked up in the prefix caches.",
    "vllm:prefix_cache_hits": "Prompt tokens that no worker had to compute.",
    "baton:deadlines": "Choices that ended because a deadline passed.",
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": "From arrival to the first token.",
    "vllm:inter_token_latency_seconds": "Between two tokens of a choice.",
    "vllm:request_time_per_output_token_seconds": "A choice's mean time between tokens.",
    "vllm:e2e_request_latency_seconds": "From arrival to the last token.",
    "vllm:request_queue_time_seconds": "Waiting for memory or for a place among the running.",
    "vllm:request_prefill_time_seconds": "Computing the prompt, the handoff included.",
    "vllm:request_decode_time_seconds": "From the first token to the last.",
    "vllm:request_inference_time_seconds": "Prefill and decode together.",
    "baton:request_handoff_time_seconds": "Waiting for KV from prefill workers.",
    "vllm:request_prompt_tokens": "The length of a prompt.",
    "vllm:request_generation_tokens": "The length of an output.",
    "vllm:request_max_num_generation_tokens": "The length of a request's longest output.",
    "vllm:request_params_n": "A request's n.",
    "vllm:request_params_max_tokens": "A request's max_tokens, where it has one.",
}


class Metrics:
    """The front end that serves a request counts it.

    Each scrape polls the workers for their state.
    """

    def __init__(self, shell: RouterShell, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.activity = Activity()
        self._shell = shell
        self._name = model_name
        self._registry = CollectorRegistry()
        self._states: dict[str, WorkerState | None] = {}  # by URL, during a scrape

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model_name", *labels], registry=self._registry)

        def histogram(name: str, text: str) -> Histogram:
            buckets = _SECONDS if name.endswith("seconds") else _TOKENS
            return Histogram(name, text, ["model_name"], buckets=buckets, registry=self._registry)

        self._counters = {n: counter(n, t).labels(model_name) for n, t in _COUNTERS.items()}
        self._histograms = {n: histogram(n, t).labels(model_name) for n, t in _HISTOGRAMS.items()}
        success = counter("vllm:request_success", "Choices that finished.", "finished_reason")
        aborts = counter("baton:aborts", "Choices that were ended early, and by whom.", "by")
        failures = counter("baton:request_failures", "Choices that were not served.", "reason")
        replays = counter("baton:replays", "Requests that came with a Last-Event-ID.", "result")
        self._replays = {has: replays.labels(model_name, word) for has, word in _RESULTS.items()}
        self._endings = {
            Reason.STOP: [success.labels(model_name, "stop")],
            Reason.LENGTH: [success.labels(model_name, "length")],
            Reason.ABORT: [
                success.labels(model_name, "abort"),
                aborts.labels(model_name, "operator"),
            ],
            Reason.CANCELLED: [aborts.labels(model_name, "client")],
        }
        for reason in set(Reason) - set(self._endings):
            self._endings[reason] = [failures.labels(model_name, reason.value)]
        self._endings[Reason.DEADLINE].append(self._counters["baton:deadlines"])
        self._registry.register(self)

    def count_refusal(self, reason: Reason) -> None:
        """Counts a request that was refused before it reached the router."""
        for counter in self._endings[reason]:
            counter.inc()

    def count_replay(self, *, has_gone_on: bool) -> None:
        self._replays[has_gone_on].inc()

    def count_tokens(
        self, generation: Generation, num_tokens: int, gap_s: float, *, is_first: bool
    ) -> None:
        self.activity.count_tokens(generation, num_tokens, gap_s, is_first=is_first)
        self._counters["vllm:generation_tokens"].inc(num_tokens)
        name = "time_to_first_token" if is_first else "inter_token_latency"
        self._histograms[f"vllm:{name}_seconds"].observe(gap_s)

    def count_request(self, generations: list[Generation], lengths: list[int]) -> None:
        self._histograms["vllm:request_max_num_generation_tokens"].observe(max(lengths))
        self._histograms["vllm:request_params_n"].observe(generations[-1].sampling.choice + 1)
        if (max_tokens := generations[0].max_tokens) is not None:
            self._histograms["vllm:request_params_max_tokens"].observe(max_tokens)

    def count_ending(self, generation: Generation, ended: StreamEnded, num_tokens: int) -> None:
        self.activity.count_ending(generation, ended, num_tokens)
        for counter in self._endings[ended.outcome.reason]:
            counter.inc()
        has_finished = ended.outcome.reason in (Reason.STOP, Reason.LENGTH)
        if (num_tokens or has_finished) and generation.sampling.choice == 0:
            self._counters["vllm:prompt_tokens"].inc(len(generation.prompt))
            self._counters["vllm:prefix_cache_queries"].inc(len(generation.prompt))
            self._counters["vllm:prefix_cache_hits"].inc(ended.num_cached)
        if not has_finished:
            return
        t = ended.timing
        prefill_s = t.handoff_s + t.prefill_s
        observed = {
            "vllm:e2e_request_latency_seconds": t.total_s,
            "vllm:request_queue_time_seconds": t.queue_s,
            "vllm:request_prefill_time_seconds": prefill_s,
            "vllm:request_decode_time_seconds": t.decode_s,
            "vllm:request_inference_time_seconds": prefill_s + t.decode_s,
            "baton:request_handoff_time_seconds": t.handoff_s,
            "vllm:request_prompt_tokens": len(generation.prompt),
            "vllm:request_generation_tokens": num_tokens,
        }
        if num_tokens > 1:
            observed["vllm:request_time_per_output_token_seconds"] = t.decode_s / (num_tokens - 1)
        for name, value in observed.items():
            self._histograms[name].observe(value)

    async def scrape(self, request: web.Request) -> web.Response:
        replies = (await self._shell.operate(Inspect())).replies
        self._states = {url: reply.state if reply else None for url, reply in replies.items()}
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}

        def add(name: str, text: str, value: float, **labels: object) -> None:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = families.setdefault(name, kind(name, text, labels=["model_name", *labels]))
            family.add_metric([self._name, *map(str, labels.values())], value)

        router = self._shell.router
        streams, counts = router.streams, router.counts
        add("baton:paused", "1 while the whole cluster is paused.", router.replica.state.is_paused)
        add("baton:pauses_total", "Pauses that operators have set.", counts["pauses"])
        add("baton:role_switches_total", "Changes of a worker's role.", counts["role switches"])
        text = "Choices that ended because no worker had their weights any more."
        add("baton:weights_gone_total", text, streams.num_orphans)
        for has_succeeded, word in _RESULTS.items():
            text, count = (
                "Updates of the weights through this gateway.",
                self._shell.num_updates[has_succeeded],
            )
            add("baton:weight_updates_total", text, count, result=word)
        add("baton:resumes_total", "Streams that moved to another worker.", streams.num_resumes)
        add("baton:streams_unplaced", "Streams that wait for a worker.", len(streams.unplaced))
        pools = [worker.limits for worker in streams.decoders if worker.limits]
        add(
            "vllm:lora_requests_info",
            "The adapters that requests use; the value is the time.",
            time.time(),
            max_lora=min((limits.max_loras for limits in pools), default=0),
            running_lora_adapters=_adapters(s for s in streams.by_id.values() if s.output),
            waiting_lora_adapters=_adapters(s for s in streams.by_id.values() if not s.output),
        )
        for worker in router.operated:
            state, of = self._states.get(worker.url), {"engine": worker.id}
            add("baton:worker_up", "1 if the worker answers.", bool(state), **of, role=worker.role)
            add("baton:worker_paused", "1 while it is paused.", worker.status == "paused", **of)
            text = "Restarts, apart from those for new weights."
            add("baton:worker_restarts_total", text, worker.num_restarts, **of)
            if worker.version:
                add("baton:weights_info", "The worker's weights.", 1, **of, version=worker.version)
            if not state:
                continue
            requests, limits, counters = state.num_requests, state.limits, state.counters
            num_waiting = sum(requests.values()) - requests[Phase.RUNNING] - requests[Phase.SENDING]
            usage = state.num_held_blocks / limits.num_blocks
            add("vllm:num_requests_running", "Requests in steps.", requests[Phase.RUNNING], **of)
            add("vllm:num_requests_waiting", "Requests not yet running.", num_waiting, **of)
            add("vllm:kv_cache_usage_perc", "The held fraction of the KV pool.", usage, **of)
            add("vllm:num_preemptions_total", "Preemptions.", counters.preemptions, **of)
            block_bytes = limits.block_bytes(state.kv_bytes_per_token)
            for kind, count in asdict(state.held_blocks).items():
                text = "The memory that requests hold in the KV pool."
                add("baton:kv_held_bytes", text, count * block_bytes, **of, kind=kind)
            received = counters.blocks_received * block_bytes
            add("baton:handoff_bytes_total", "Blocks that handoffs have filled.", received, **of)
            num_blocks = limits.num_kv_blocks
            pool = {"block_size": limits.block_size, "num_gpu_blocks": num_blocks}
            add(
                "vllm:cache_config_info",
                "The KV pool.",
                1,
                **of,
                **pool,
                enable_prefix_caching=True,
            )
            stranded = state.num_stranded_transfers
            add(
                "baton:stranded_transfers",
                "Handoffs with reads that neither end nor can be cancelled.",
                stranded,
                **of,
            )
            add("baton:handoffs_open", "Loads in flight.", state.num_loads, **of)
            for result, count in counters.handoffs.items():
                add("baton:handoffs_total", "Handoffs.", count, **of, result=result)
        return iter(families.values())


def _adapters(streams: Iterable[Stream]) -> str:
    return ",".join(sorted({s.generation.adapter.name for s in streams if s.generation.adapter}))
