"""The inspector's routes: public static files, and data routes that are subject to access control."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailrace.apis.serialization import decode_json, encode_json, encode_openai_error
from tailrace.backends.model_registry import ModelRegistry
from tailrace.errors import ReplyError, RequestError
from tailrace.records.store import RecordStore
from tailrace.server.auth import AccessPolicy
from tailrace.server.inspector.records import RecordQuery, list_records, load_record_bytes, load_stored_record
from tailrace.server.inspector.report import ParseRequest, build_report, export_as_test
from tailrace.server.inspector.samples import describe_backend, get_setup_data
from tailrace.server.limits import ConcurrencyLimiter, RequestTooLargeError
from tailrace.server.logs import log_and_convert_error
from tailrace.server.request_body import RequestBodyReader
from tailrace.server.request_log import get_log_entry

RAW_GENERATION_PATH = "/inspector/ask"
_SCRIPTS = ("main", "editor", "settings", "records", "server", "view", "dom", "history", "record_list")
STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/inspector/style.css": ("style.css", "text/css"),
    "/inspector/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/inspector/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}

_JSON_MEDIA_TYPE = "application/json"
_MAX_PARSE_REQUEST_MIB = 4
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # so that no string can be assigned as HTML
)
_STATIC_FILE_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class InspectorRoutes:
    def __init__(
        self,
        registry: ModelRegistry,
        body_reader: RequestBodyReader,
        limiter: ConcurrencyLimiter,
        record_store: RecordStore | None,
        access: AccessPolicy,
    ) -> None:
        post_handlers: dict[str, Callable[[bytes], object]] = {
            "parse": partial(_handle_parse_request, build_report),
            "test": partial(_handle_parse_request, export_as_test),
            "record": load_record_bytes,
        }
        self.routes = [
            *(Route(path, partial(_serve_static_file, *file)) for path, file in STATIC_FILES.items()),
            _create_data_route("setup", self._get_setup),
            _create_data_route("status", self._get_status),
            _create_data_route("records/{name}", self._get_record),
            *(
                _create_data_route(name, partial(self._handle_post, handler), "POST")
                for name, handler in post_handlers.items()
            ),
        ]
        self._registry = registry
        self._body_reader = body_reader
        self._limiter = limiter
        self._record_store = record_store
        self._access = access
        self._lock = asyncio.Lock()  # one at a time: more threads would take the GIL from the streams

    async def _get_setup(self, _: Request) -> bytes:
        return encode_json(await run_in_threadpool(get_setup_data))

    async def _get_status(self, request: Request) -> bytes:
        """Return the models and records. The page polls this every few seconds."""
        get_log_entry(request.scope).is_polling = True
        status: dict[str, Any] = {"model": None, "served": None, "problem": None, "records": None}
        try:
            served = (await self._registry.select_model(request.query_params.get("model", ""))).served_model
            status["model"] = served.name
            status["served"] = describe_backend(await served.get_backend())
        except ReplyError as error:  # pasted text and records need no model
            status["problem"] = str(error)
        status["models"] = [model.name for model in self._registry.models if model.supports_chat]
        owner = self._access.identify_record_owner(request.headers)
        if self._record_store:
            status |= await run_in_threadpool(list_records, self._record_store, owner, _parse_record_query(request))
        return encode_json(status)

    async def _get_record(self, request: Request) -> bytes:
        owner = self._access.identify_record_owner(request.headers)
        async with self._limiter.acquire_slot():
            return await self._run_exclusively(
                lambda: load_stored_record(self._record_store, request.path_params["name"], owner)
            )

    async def _handle_post(self, handler: Callable[[bytes], object], request: Request) -> bytes:
        async with self._limiter.acquire_slot():
            body = await self._body_reader.decode_body(await self._body_reader.receive_body(request), bytes)
            return await self._run_exclusively(lambda: handler(body))

    async def _run_exclusively(self, handler: Callable[[], object]) -> bytes:
        async with self._lock:
            return await asyncio.to_thread(lambda: encode_json(handler()))


def _parse_record_query(request: Request) -> RecordQuery:
    try:
        return msgspec.convert(dict(request.query_params), RecordQuery, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"the query string is invalid: {error}") from error


def _handle_parse_request(handler: Callable[[ParseRequest], object], body: bytes) -> object:
    if len(body) > _MAX_PARSE_REQUEST_MIB * 2**20:
        message = f"the text and tools are over the inspector's limit of {_MAX_PARSE_REQUEST_MIB} MiB"
        raise RequestTooLargeError(message, code="request_too_large")
    return handler(decode_json(body, ParseRequest))


def _create_data_route(name: str, handler: Callable[[Request], Awaitable[bytes]], method: str = "GET") -> Route:
    async def handle_request(request: Request) -> Response:
        try:
            return Response(await handler(request), headers={"cache-control": "no-store"}, media_type=_JSON_MEDIA_TYPE)
        except Exception as error:
            failure = log_and_convert_error(error)
            return Response(
                encode_openai_error(failure), failure.status, dict(failure.headers), media_type=_JSON_MEDIA_TYPE
            )

    return Route(f"/inspector/{name}", handle_request, methods=[method])


def _serve_static_file(name: str, media_type: str, _: Request) -> Response:
    return Response(
        (files(__package__) / "page" / name).read_bytes(), headers=_STATIC_FILE_HEADERS, media_type=media_type
    )
