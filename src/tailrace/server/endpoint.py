"""The lifecycle of one API request: admission, decoding, generation, response, and cancellation on disconnect.

Three external events can end a response: the client disconnects, the client stops reading, or the server shuts down.
Each is a deadline around the work. When one expires, the work is cancelled, which frees the engine, and the deadline's
error is raised instead. So every failure reaches one `except` clause. Before the stream has started it becomes an HTTP
error response, and afterwards it becomes the API's final error event.
"""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from tailrace.apis.chat_proxy import read_model_name
from tailrace.apis.handlers import get_response_model_name
from tailrace.apis.protocol import HandlerContext, RequestHandler, TokenCountHandler
from tailrace.apis.serialization import encode_openai_error
from tailrace.backends.deadline import BackgroundTask, Deadline
from tailrace.backends.model_registry import ModelRegistry, ModelSelection
from tailrace.backends.request import Request
from tailrace.backends.usage import Usage
from tailrace.errors import ReplyError, RequestError
from tailrace.parsing.parser import CallMode
from tailrace.server.auth import AccessPolicy
from tailrace.server.limits import ClientDisconnectedError, ConcurrencyLimiter, ServerLimits, check_tool_count
from tailrace.server.logs import log_and_convert_error
from tailrace.server.metrics import Metrics
from tailrace.server.pass_through import (
    PASS_THROUGH_ROUTES,
    PassThroughRequest,
    relay_response,
)
from tailrace.server.recorder import Recorder, RequestRecording
from tailrace.server.request_body import RequestBody, RequestBodyReader
from tailrace.server.request_log import RequestLogEntry, get_log_entry
from tailrace.server.response import AsgiResponseWriter, ResponseSender
from tailrace.server.websocket import CONNECTION_SCOPE_KEY

_API_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_CREDENTIAL_HEADERS = frozenset({*_API_KEY_HEADERS, "proxy-authorization", "cookie"})


class _RequestContext(NamedTuple):
    """Per-request state, apart from the body."""

    headers: Headers
    writer: AsgiResponseWriter
    log_entry: RequestLogEntry
    recording: RequestRecording | None
    handler_context: HandlerContext


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One POST route. Plain ASGI, because Starlette does not detect a disconnect during a non-streaming response."""

    route: str
    handler_class: type[RequestHandler] | None  # None for a route that is only passed through
    registry: ModelRegistry
    limits: ServerLimits
    body_reader: RequestBodyReader
    limiter: ConcurrencyLimiter
    metrics: Metrics
    keep_alive_seconds: float
    context: HandlerContext
    recorder: Recorder | None
    access: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log_entry, http_request, writer = get_log_entry(scope), HttpRequest(scope, receive), AsgiResponseWriter(send)
        headers: tuple[tuple[str, str], ...] = ()
        failure: ReplyError | None = None
        recording = RequestRecording(self.route, log_entry, http_request.headers) if self.recorder else None
        owner = self.access.identify_owner(http_request.headers)
        context = self.context.bind_request(owner, scope.get(CONNECTION_SCOPE_KEY))
        request_context = _RequestContext(http_request.headers, writer, log_entry, recording, context)
        handle_request = self._handle_pass_through if self.route in PASS_THROUGH_ROUTES else self._handle_api_request
        try:
            async with self.limiter.acquire_slot():
                with self.metrics.track_in_flight():
                    body = await self.body_reader.receive_body(http_request)
                    async with Deadline(None, ClientDisconnectedError("the client disconnected")) as deadline:
                        with BackgroundTask(_expire_on_disconnect, receive, deadline):
                            if recording:
                                body = await self.body_reader.decode_body(body, recording.capture_body)
                            final_bytes = await handle_request(body, request_context)
                    if writer.save_response:
                        await writer.save_response()
            status = 200
        except Exception as error:
            failure = log_and_convert_error(error)
            status, headers, log_entry.error_code = failure.status, failure.headers, failure.code
            final_bytes = (
                writer.encode_stream_error
                or (self.handler_class.encode_error if self.handler_class else encode_openai_error)
            )(failure)
            if writer.save_response:  # a failed stream has already sent its ids
                with suppress(ReplyError):  # the client gets the first error
                    await writer.save_response()
        # Send the final bytes last, so that the slot is released and metrics are updated when the client has them.
        log_entry.status = status
        self.metrics.count_request(self.route, status, log_entry.served_model_name, log_entry.key_name)
        if self.recorder and recording:
            self.recorder.submit_recording(recording, failure, self.access.identify_record_owner(http_request.headers))
        with suppress(OSError):  # a timeout, or a disconnect on some ASGI servers
            async with asyncio.timeout(self.limits.client_timeout_seconds):
                await writer.finish_response(status, final_bytes, headers)

    async def _select_model(self, name: str, log_entry: RequestLogEntry) -> ModelSelection:
        selection = await self.registry.select_model(name)
        log_entry.model = log_entry.served_model_name = selection.served_model.name
        return selection

    async def _handle_pass_through(self, body: RequestBody, request_context: _RequestContext) -> bytes:
        """Forward the request to the model's engine. If it lacks the route, fall back to the route's own handler."""
        _, writer, log_entry, recording, _ = request_context
        request = await self.body_reader.decode_body(body, partial(PassThroughRequest.from_json, self.route))
        selection = await self._select_model(request.model, log_entry)
        pass_through = selection.served_model.pass_through
        if not (pass_through and pass_through.should_proxy(self.route, request.fields)):
            if self.handler_class is None:
                raise selection.served_model.build_unsupported_route_error(self.route)
            return await self._handle_api_request(RequestBody.from_bytes(request.text), request_context)
        selection.served_model.image_limits.validate_urls(request.media_urls)
        if recording:
            recording.was_passed_through = True
        log_entry.count_events(list(selection.notices))
        self.metrics.count_notices(log_entry)
        served_model = selection.served_model
        is_forwarded = not selection.is_alias and served_model.accepts_model_name(request.model)
        name = request.model if is_forwarded else served_model.name
        with self.limiter.acquire_choice_slots(request.choice_count):
            async with pass_through.proxy_request(self.route, name, request.fields) as upstream_response:
                await relay_response(
                    upstream_response.content_type, upstream_response.chunks, selection.notices, writer, self.limits
                )
        return b""

    async def _handle_api_request(self, body: RequestBody, request_context: _RequestContext) -> bytes:
        """Run the API's handler. Returns the unsent bytes: a complete body, or the last chunk of a stream."""
        headers, writer, log_entry, recording, handler_context = request_context
        handler = await self._create_handler(body, handler_context)
        await handler.load_history()
        check_tool_count(handler.request, self.limits)
        handler.resolve_model_name(self.registry)
        selection = await self._select_model(handler.request.model, log_entry)
        if selection.is_alias:  # a chat upstream would otherwise receive the alias
            handler.set_model_name(selection.served_model.name)
        if selection.notices:
            handler.add_notices(selection.notices)
        if response_body := await handler.respond_without_generation(selection.served_model, usage := Usage(0)):
            log_entry.usage = usage
            log_entry.count_events(list(handler.request.notices))
            self.metrics.count_notices(log_entry)
            return response_body
        backend = await selection.served_model.get_backend()
        log_entry.model = get_response_model_name(backend, handler.request)
        if isinstance(handler, TokenCountHandler):
            measurement = await backend.count_tokens(handler.request)
            log_entry.usage = Usage(measurement.token_count)
            return handler.encode_token_count(measurement)
        generator = await handler.prepare_generation(backend, recording.wrap_backend(backend) if recording else backend)
        encoder = handler.create_encoder(backend)
        writer.save_response = encoder.save_response
        sender = ResponseSender(
            encoder, handler.is_streaming, writer, log_entry, self.metrics, self.limits, self.keep_alive_seconds
        )
        if len(handler.choices) < 2:
            return await sender.send_single_choice(generator, _attach_headers(handler.request, headers))
        with self.limiter.acquire_choice_slots(len(handler.choices)):
            return await sender.send_multiple_choices(
                generator, [_attach_headers(request, headers) for request in handler.choices]
            )

    async def _create_handler(self, body: RequestBody, context: HandlerContext) -> RequestHandler:
        handler_class = self.handler_class
        assert handler_class is not None
        if handler_class.proxy_class and self.registry.has_chat_body_model:  # then the model determines the handler
            model_name, text = await self.body_reader.decode_body(body, lambda text: (read_model_name(text), text))
            body = RequestBody.from_bytes(text)
            if (await self.registry.select_model(model_name)).served_model.accepts_chat_body:
                handler_class = handler_class.proxy_class
        return await self.body_reader.decode_body(body, lambda text: handler_class(text, context))


async def _expire_on_disconnect(receive: Receive, deadline: Deadline) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    deadline.reschedule(0)


def _attach_headers(request: Request, headers: Headers) -> Request:
    """Attach the HTTP headers to `request`, except credentials, so that no engine can forward the client's key."""
    safe_headers = {name: value for name, value in headers.items() if name not in _CREDENTIAL_HEADERS}
    call_mode = _parse_call_mode_header(
        headers
    )  # parsed even if `request.calls` is set, so an invalid value is always rejected
    max_retries = _parse_max_retries_header(headers)
    if request.max_retries is not None:
        max_retries = request.max_retries
    return replace(request, calls=request.calls or call_mode, max_retries=max_retries, headers=safe_headers)


def _parse_max_retries_header(headers: Headers) -> int | None:
    if not (value := headers.get("tailrace-max-retries", "")):
        return None
    if not re.fullmatch("[0-9]{1,9}", value):
        message = "the Tailrace-Max-Retries header must be an integer of at least 0"
        raise RequestError(message, param="Tailrace-Max-Retries")
    return int(value)


def _parse_call_mode_header(headers: Headers) -> CallMode | None:
    match headers.get("tailrace-calls", "").lower():
        case "":
            return None
        case "live":
            return "live"
        case "whole":
            return "whole"
        case _:
            raise RequestError("the Tailrace-Calls header must be 'live' or 'whole'", param="Tailrace-Calls")
