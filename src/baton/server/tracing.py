"""Exports one OpenTelemetry trace for each request, with spans from its gateway and its workers.

The gateway's span continues the client's `traceparent`, and travels to the workers in the request's
labels. A worker makes its spans from the request's timeline once the request has ended there.
"""

import asyncio
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from baton.core.protocol.events import AttemptSpan, Trace
from baton.errors import SetupError

if TYPE_CHECKING:  # OpenTelemetry is an extra.
    from opentelemetry.sdk.trace.export import SpanExporter

_FLUSH_S = 2.0


@dataclass
class RequestSpan:
    """What a handler records for its request's span. Only sampled requests have a `traceparent`."""

    traceparent: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    attempts: list[AttemptSpan] = field(default_factory=list)
    problem: str | None = None


class Tracing:
    """Without an endpoint, this does nothing."""

    def __init__(self, endpoint: str | None, process: str) -> None:
        self._provider = None
        if not endpoint:
            return
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            exporter = _make_exporter(endpoint)
        except ImportError as error:
            raise SetupError(
                "--otlp-traces-endpoint needs OpenTelemetry: pip install 'baton-serve[otel]'"
            ) from error
        service = os.environ.get("OTEL_SERVICE_NAME") or "baton"
        resource = Resource.create({"service.name": service, "service.instance.id": process})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("baton")
        self._propagator = TraceContextTextMapPropagator()

    @contextmanager
    def request(self, route: str, headers: Mapping[str, str]) -> Iterator[RequestSpan]:
        if not self._provider:
            yield RequestSpan()
            return
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

        carrier, began_ns = dict[str, str](), time.time_ns()
        parent = self._propagator.extract(headers)
        span = self._tracer.start_span(f"POST {route}", parent, SpanKind.SERVER)
        if span.is_recording():
            self._propagator.inject(carrier, set_span_in_context(span))
        told = RequestSpan(carrier.get("traceparent"))
        try:
            yield told
        finally:
            span.set_attributes({k: v for k, v in told.attributes.items() if v is not None})
            for attempt in (own for own in told.attempts if own.is_lost):
                at_ns = began_ns + int(attempt.end_s * 1e9)
                name = "handoff failed" if attempt.is_handoff else "worker lost"
                span.add_event(name, {"baton.worker": attempt.worker}, at_ns)
            if told.problem:
                span.set_status(StatusCode.ERROR, told.problem)
            span.end()

    def record(self, trace: Trace) -> None:
        """A worker's part of a request: one span, with a child for each phase."""
        if not (self._provider and trace.labels.traceparent and (phases := trace.timeline.spans)):
            return
        from opentelemetry.trace import set_span_in_context

        born_ns = time.time_ns() - int(phases[-1].end_s * 1e9)

        def at(age_s: float) -> int:
            return born_ns + int(age_s * 1e9)

        whole = self._tracer.start_span(
            "prefill" if trace.timeline.is_handoff else "decode",
            self._propagator.extract({"traceparent": trace.labels.traceparent}),
            attributes={"gen_ai.response.id": trace.labels.response_id},
            start_time=at(phases[0].start_s),
        )
        within = set_span_in_context(whole)
        for phase in phases:
            span = self._tracer.start_span(phase.phase.value, within, start_time=at(phase.start_s))
            span.end(at(phase.end_s))
        whole.end(at(phases[-1].end_s))

    async def close(self) -> None:
        """A collector that is down must not hold up the exit."""
        if self._provider:
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(self._provider.shutdown), _FLUSH_S)


def _make_exporter(endpoint: str) -> "SpanExporter":
    """The protocol is gRPC as in vLLM, unless the endpoint has the path of OTLP over HTTP."""
    usual = "http/protobuf" if endpoint.rstrip("/").endswith("/v1/traces") else "grpc"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or usual
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        is_plain = endpoint.startswith(("grpc://", "http://"))
        return grpc.OTLPSpanExporter(endpoint, insecure=is_plain or None)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint)
    raise SetupError("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL should be grpc or http/protobuf.")
