"""Spans that `tailrace serve` exports to an OTLP receiver on loopback."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tailrace.server.http_server import serve_in_background
from tailrace.server.tracing import create_tracer
from tests.upstream.mock import MockOutput
from tests.upstream.programs import find_free_port
from tests.upstream.router import HERMES_TEMPLATE, MockRouter

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def read_attributes(message):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in message.attributes}


@pytest.mark.parametrize("worker_count", [1, 2])
def test_spans_reach_receiver_with_counts_and_no_text(start_server, exit_stack, worker_count):
    payloads = []

    async def receive_spans(request):
        payloads.append(await request.body())
        return Response(media_type="application/x-protobuf")

    receiver = Starlette(routes=[Route("/v1/traces", receive_spans, methods=["POST"])])
    receiver_url = exit_stack.enter_context(serve_in_background(receiver))
    router = exit_stack.enter_context(MockRouter({"toy": HERMES_TEMPLATE}))
    config = {"upstream": router.url, "api-key": {"ci": "private-key"}, "workers": worker_count}
    server = start_server(config, OTEL_EXPORTER_OTLP_ENDPOINT=receiver_url, OTEL_SERVICE_NAME="gateway")
    router.add("private-reply"), router.add(MockOutput("private-reply", then="error"))
    fields = {"key": "private-key", "messages": [{"role": "user", "content": "private-prompt"}]}
    _, reply = server.post_chat("private-name", headers={"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01"}, **fields)
    failure_status, _ = server.post_chat(**fields)
    server.send_request("GET", "/health")
    server.stop_server()  # which exports the buffered spans

    batches = [batch for payload in payloads for batch in ExportTraceServiceRequest.FromString(payload).resource_spans]
    assert {read_attributes(batch.resource)["service.name"] for batch in batches} == {"gateway"}
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    span, failed_span = sorted(spans, key=lambda span: span.start_time_unix_nano)
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat toy", TRACE_ID, PARENT_ID)
    expected_attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.response.model": "toy",
        "gen_ai.usage.input_tokens": reply["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": reply["usage"]["completion_tokens"],
        "tailrace.key_name": "ci",
    }
    assert expected_attributes.items() <= read_attributes(span).items()
    assert failed_span.status.code == failed_span.status.STATUS_CODE_ERROR
    assert read_attributes(failed_span)["error.type"] == str(failure_status)
    assert b"private" not in b"".join(payloads)
    assert router.received[0].headers["traceparent"] == f"00-{TRACE_ID}-{span.span_id.hex()}-01"
    logged_ids = {line.get("trace_id") for line in server.read_request_lines()}
    assert logged_ids == {TRACE_ID, failed_span.trace_id.hex(), None}


def test_unreachable_receiver_affects_neither_requests_nor_shutdown(start_server, chat_upstream):
    server = start_server(chat_upstream.table, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{find_free_port()}")
    assert server.post_chat()[0] == 200
    server.stop_server()


@pytest.mark.parametrize(
    ("variables", "expected_warning"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, ""),
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "must be http/protobuf"),
    ],
)
def test_tracing_is_off_unless_otlp_over_http_is_configured(monkeypatch, caplog, variables, expected_warning):
    for name, value in ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"} | variables).items():
        monkeypatch.setenv(name, value)
    assert create_tracer() is None
    assert expected_warning in caplog.text if expected_warning else not caplog.text
