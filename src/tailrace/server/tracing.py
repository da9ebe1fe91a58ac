"""OpenTelemetry tracing: one span per model request, with the GenAI semantic conventions.

Tracing is off, and the SDK is not imported, unless the standard `OTEL_*` variables name an exporter or an endpoint. A
span is built from the request's log entry, which has names and counts but no prompt or output text.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import TYPE_CHECKING

from starlette.datastructures import MutableHeaders
from starlette.types import Scope

from tailrace.backends.served_model import run_in_daemon_thread
from tailrace.extras import has_extra
from tailrace.server.request_log import RequestLogEntry, get_log_entry

if TYPE_CHECKING:
    from opentelemetry.util.types import AttributeValue

logger = logging.getLogger(__name__)

_FLUSH_TIMEOUT_SECONDS = 2.0  # an unreachable collector must not delay shutdown for longer
_OPERATIONS_BY_ROUTE = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/responses/compact": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/infill": "text_completion",
    "/v1/embeddings": "embeddings",
    "/api/chat": "chat",
    "/api/generate": "text_completion",
    "/api/embed": "embeddings",
    "/api/embeddings": "embeddings",
}


def create_tracer() -> "RequestTracer | None":
    """Return a tracer if the environment enables OTLP export.

    A platform often sets the variables for all its services, so an unusable configuration only logs a warning.
    """
    exporter_names = os.environ.get("OTEL_TRACES_EXPORTER", "").replace(",", " ").lower().split()
    is_requested = bool(exporter_names or _get_exporter_variable("ENDPOINT"))
    if not is_requested or "none" in exporter_names or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter_names and "otlp" not in exporter_names:
        logger.warning("tracing is off: OTEL_TRACES_EXPORTER must be otlp")
    elif _get_exporter_variable("PROTOCOL") not in ("", "http/protobuf"):
        logger.warning("tracing is off: OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf")
    elif not has_extra("tracing"):
        logger.warning("tracing is off: it needs the 'tracing' extra. In a clone, pip install '.[tracing]'")
    else:
        return RequestTracer()
    return None


def _get_exporter_variable(suffix: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{suffix}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{suffix}", "")


class RequestTracer:
    """Exports spans through its own provider, so that a host app's global provider is unaffected."""

    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        defaults = Resource.create({"service.name": "tailrace", "service.version": version("tailrace")})
        self._provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("tailrace", version("tailrace"))

    @contextmanager
    def trace_request(self, route: str, scope: Scope) -> Iterator[None]:
        """Run a POST request in a span. The trace headers in `scope` are replaced, to parent an upstream's span."""
        from opentelemetry import context, propagate, trace

        entry, headers = get_log_entry(scope), MutableHeaders(scope=scope)
        parent_context = propagate.extract(headers, context.get_current())
        # The span is not made current, and records no exception: a message may quote the prompt.
        span = self._tracer.start_span(f"POST {route}", parent_context, trace.SpanKind.SERVER)
        entry.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        propagate.inject(headers, trace.set_span_in_context(span, parent_context))
        try:
            yield
        finally:
            if operation := _OPERATIONS_BY_ROUTE.get(route):
                span.update_name(f"{operation} {entry.model}" if entry.model else operation)
            span.set_attributes(_build_attributes(route, entry))
            if (entry.status or 500) >= 500:  # by convention, a client error does not fail a server span
                span.set_status(trace.StatusCode.ERROR)
            span.end()

    async def aclose(self) -> None:
        """Export the buffered spans."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT_SECONDS):
                await asyncio.wrap_future(run_in_daemon_thread(self._provider.shutdown))


def _build_attributes(route: str, entry: RequestLogEntry) -> dict[str, "AttributeValue"]:
    operation, usage, status = _OPERATIONS_BY_ROUTE.get(route), entry.usage, entry.status or 500
    attributes: dict[str, AttributeValue | None] = {
        "http.request.method": "POST",
        "http.route": route,
        "http.response.status_code": status,
        "error.type": str(status) if status >= 400 else None,  # not the error code, which an upstream may choose
        "tailrace.request_id": entry.id,
        "tailrace.key_name": entry.key_name or None,
        "tailrace.notices": sorted(entry.notice_counts) or None,
    }
    if operation:
        attributes |= {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "tailrace",
            "gen_ai.request.model": entry.served_model_name or None,
            "gen_ai.response.model": entry.model,
            "gen_ai.response.finish_reasons": [entry.finish_reason] if entry.finish_reason else None,
            "gen_ai.response.time_to_first_chunk": entry.first_token_seconds,
        }
    if operation and usage:
        attributes |= {
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        }
    return {name: value for name, value in attributes.items() if value is not None}
