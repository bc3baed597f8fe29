"""One trace across the gateway and both workers, as a collector receives it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.client import completion, eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(params=["http", "grpc"])
async def collector(request):
    received = []

    class Collector(service.TraceServiceServicer):
        def Export(self, export, context):
            received.extend(export.resource_spans)
            return messages.ExportTraceServiceResponse()

    async def take(request):
        Collector().Export(
            messages.ExportTraceServiceRequest.FromString(await request.read()), None
        )
        return web.Response()

    if request.param == "http":
        (app := web.Application()).router.add_post("/v1/traces", take)
        async with TestServer(app, host="127.0.0.1") as server:
            yield str(server.make_url("/v1/traces")), received
    else:
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(Collector(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"grpc://127.0.0.1:{port}", received
        await asyncio.to_thread(server.stop(0).wait)


async def test_one_trace_continues_the_clients_through_gateway_decode_and_prefill(
    collector, servers, monkeypatch
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    endpoint, received = collector
    gateway = await servers.cluster(otlp_traces_endpoint=endpoint)
    for flags, word in (("00", "unsampled"), ("01", "swordfish")):
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-{flags}"}
        answer = await gateway.post("/v1/completions", completion(f"{word} " * 20), headers=headers)

    async def collect():
        spans = {
            (
                next(
                    a.value.string_value
                    for a in own.resource.attributes
                    if a.key == "service.instance.id"
                ),
                span.name,
            ): span
            for own in list(received)
            for scope in own.scope_spans
            for span in scope.spans
        }
        return (
            spans.keys()
            >= {
                ("gateway", "POST /v1/completions"),
                ("decode-0", "decode"),
                ("prefill-0", "prefill"),
            }
            and spans
        )

    spans = await eventually(collect)
    root, decode = spans["gateway", "POST /v1/completions"], spans["decode-0", "decode"]
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert root.parent_span_id.hex() == PARENT
    assert decode.parent_span_id == spans["prefill-0", "prefill"].parent_span_id == root.span_id
    assert spans["decode-0", "receiving"].parent_span_id == decode.span_id
    assert root.start_time_unix_nano < decode.start_time_unix_nano < decode.end_time_unix_nano
    text = str(received)
    assert text.count("POST /v1/completions") == 1 and answer["id"] in text
    assert "swordfish" not in text
    await servers.close()
