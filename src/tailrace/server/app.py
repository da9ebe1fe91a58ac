"""The ASGI app: access control and routing.

Everything that depends on the models or the keys is in a `_Router`. A reload replaces the router, and each request
keeps the one that it started with, so it never sees a mix of two configurations.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tailrace.apis.chat.writer import ReasoningField
from tailrace.apis.completions.handler import CompletionsHandler
from tailrace.apis.handlers import (
    ChatHandler,
    CountTokensHandler,
    MessagesHandler,
    RenderHandler,
)
from tailrace.apis.ollama.handlers import (
    OllamaChatHandler,
    OllamaEmbedHandler,
    OllamaGenerateHandler,
    OllamaLegacyEmbedHandler,
    OllamaShowHandler,
)
from tailrace.apis.protocol import HandlerContext, RequestHandler
from tailrace.apis.responses.handler import CompactHandler, InputTokensHandler, ResponsesHandler
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.protocol import Backend
from tailrace.backends.served_model import ServedModel
from tailrace.errors import RequestError
from tailrace.server.auth import AccessPolicy
from tailrace.server.endpoint import Endpoint
from tailrace.server.inspector.raw_generation import RawGenerationHandler
from tailrace.server.inspector.routes import RAW_GENERATION_PATH, STATIC_FILES, InspectorRoutes
from tailrace.server.limits import ConcurrencyLimiter, ServerLimits
from tailrace.server.metrics import METRICS_CONTENT_TYPE, Metrics
from tailrace.server.model_list import ModelListRoutes
from tailrace.server.ollama_routes import OLLAMA_PREFIX, OllamaRoutes, build_management_error
from tailrace.server.pass_through import PASS_THROUGH_ROUTES
from tailrace.server.readiness import ReadinessChecker
from tailrace.server.recorder import Recorder, RecordSettings
from tailrace.server.request_body import RequestBodyReader
from tailrace.server.request_log import get_log_entry, run_with_request_log
from tailrace.server.response import AsgiResponseWriter
from tailrace.server.store_routes import create_store_routes
from tailrace.server.tracing import RequestTracer, create_tracer
from tailrace.server.websocket import WEBSOCKET_PATH, WebSocketEndpoint, reject_handshake
from tailrace.store.client import Store
from tailrace.store.settings import StoreSettings

# An entry here gives an API its route, access errors in its own error format, and metrics.
API_HANDLERS: Mapping[str, type[RequestHandler]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/chat/completions/render": RenderHandler,
    "/v1/completions": CompletionsHandler,
    "/v1/responses": ResponsesHandler,
    "/v1/responses/compact": CompactHandler,
    "/v1/responses/input_tokens": InputTokensHandler,
    "/v1/messages": MessagesHandler,
    "/v1/messages/count_tokens": CountTokensHandler,
    "/api/chat": OllamaChatHandler,
    "/api/generate": OllamaGenerateHandler,
}
_UNRECORDED_HANDLERS: Mapping[str, type[RequestHandler]] = {  # they generate no text
    "/api/embed": OllamaEmbedHandler,
    "/api/embeddings": OllamaLegacyEmbedHandler,
    "/api/show": OllamaShowHandler,
}
PUBLIC_PATHS = frozenset({"/health", "/ready", *STATIC_FILES})  # all other paths, even unknown, are access-checked

_DRAIN_POLL_SECONDS = 0.1


def _get_post_routes() -> dict[str, type[RequestHandler] | None]:
    """Return the handler class of each POST route. None marks a route that is only passed through to the engine."""
    handlers = {**API_HANDLERS, **_UNRECORDED_HANDLERS}
    return {route: handlers.get(route) for route in (*handlers, *PASS_THROUGH_ROUTES)}


def create_app(
    models: Backend | ModelRegistry,
    access: AccessPolicy | None = None,
    limits: ServerLimits | None = None,
    *,
    keep_alive_seconds: float = 5.0,
    reasoning_field: ReasoningField = "reasoning_content",
    records: RecordSettings | None = None,
    store: StoreSettings | None = None,
) -> "AsgiApp":
    registry = models if isinstance(models, ModelRegistry) else ModelRegistry([ServedModel.from_backend(models)])
    recorder = Recorder(records) if records else None
    limits = limits or ServerLimits()
    return AsgiApp(
        registry,
        access or AccessPolicy(),
        limits,
        keep_alive_seconds,
        HandlerContext(reasoning_field, Store(store), limits.max_body_bytes),
        recorder,
        create_tracer(),
    )


class AsgiApp:
    def __init__(
        self,
        registry: ModelRegistry,
        access: AccessPolicy,
        limits: ServerLimits,
        keep_alive_seconds: float,
        context: HandlerContext,
        recorder: Recorder | None,
        tracer: RequestTracer | None,
    ) -> None:
        self.limiter = ConcurrencyLimiter(limits.max_requests)
        self.limits = limits
        self.store = context.store
        self.metrics = Metrics()
        self.body_reader = RequestBodyReader(limits)
        self.keep_alive_seconds = keep_alive_seconds
        self.context = context
        self.recorder = recorder
        self.tracer = tracer
        self._router = _Router(self, registry, access)
        self._websocket_endpoint = WebSocketEndpoint(self, limits, self.body_reader)
        self._active_requests: set[object] = set()  # one token for each
        self._drain_tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            self._active_requests.add(request_token := object())
            try:
                await run_with_request_log(self._router.cors_app, scope, receive, send)
            finally:
                self._active_requests.remove(request_token)
        elif scope["type"] == "websocket":
            await self._authorize_websocket(scope, receive, send)
        else:
            await self._router.cors_app(scope, receive, send)

    async def aclose(self) -> None:
        """Close the backends and their connections. Call it only for a mounted app, which gets no lifespan events."""
        await run_in_threadpool(self.store.close)
        await asyncio.gather(*self._drain_tasks)
        await self._router.registry.aclose()
        if self.recorder:
            await self.recorder.flush()
        if self.tracer:
            await self.tracer.aclose()

    async def apply_configuration(self, registry: ModelRegistry, access: AccessPolicy, secrets: Iterable[str]) -> None:
        """Serve later requests with `registry` and `access`, and redact `secrets` from records.

        The models that `registry` lacks are closed when the running requests have ended.
        """
        if self.recorder:
            self.recorder.add_secrets(secrets)
        previous_registry, self._router = self._router.registry, _Router(self, registry, access)
        task = asyncio.create_task(self._close_after_requests(previous_registry, registry))
        self._drain_tasks.add(task)
        task.add_done_callback(self._drain_tasks.discard)

    async def _close_after_requests(self, registry: ModelRegistry, successor: ModelRegistry) -> None:
        earlier_requests = set(self._active_requests)
        while not earlier_requests.isdisjoint(self._active_requests):
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await registry.aclose(shared_with=successor)

    async def _authorize_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._router.access.authorize_request(scope)
            if _get_route_path(scope) != WEBSOCKET_PATH:
                raise RequestError(f"only {WEBSOCKET_PATH} accepts a WebSocket")
        except RequestError as error:
            self.metrics.count_request(WEBSOCKET_PATH, error.status)
            await reject_handshake(scope, send, error)
        else:
            await self._websocket_endpoint(scope, receive, send)


class _Router:
    """The HTTP routes of `app` for one model registry and access policy."""

    def __init__(self, app: AsgiApp, registry: ModelRegistry, access: AccessPolicy) -> None:
        self.registry = registry
        self.access = access
        self._app = app
        self._readiness = ReadinessChecker(registry)
        app.metrics.initialize_series((model.name for model in registry.models), access.key_names)
        handlers: dict[str, type[RequestHandler] | None] = {
            **_get_post_routes(),
            RAW_GENERATION_PATH: RawGenerationHandler,
        }
        self._endpoints = {
            route: Endpoint(
                route,
                handler_class,
                registry,
                app.limits,
                app.body_reader,
                app.limiter,
                app.metrics,
                app.keep_alive_seconds,
                app.context,
                app.recorder if route in API_HANDLERS else None,
                access,
            )
            for route, handler_class in handlers.items()
        }
        self._routes = [
            *(Route(route, self._endpoints[route], methods=["POST"]) for route in _get_post_routes()),
            *create_store_routes(app.store, access, app.limits, app.body_reader, app.limiter, app.metrics),
            *ModelListRoutes(registry).routes,
            *OllamaRoutes(registry).routes,
            Route("/health", self._get_health),
            Route("/ready", self._get_readiness),
            Route("/metrics", self._get_metrics),
        ]
        generate_route = Route(RAW_GENERATION_PATH, self._endpoints[RAW_GENERATION_PATH], methods=["POST"])
        record_store = app.recorder.store if app.recorder else None
        inspector_routes = [
            *InspectorRoutes(registry, app.body_reader, app.limiter, record_store, access).routes,
            generate_route,
        ]
        self._starlette = Starlette(
            routes=[*self._routes, *inspector_routes],
            exception_handlers={HTTPException: self._handle_unknown_route},
            lifespan=self._manage_lifespan,
        )
        self.cors_app = access.wrap_with_cors(self._authorize_and_dispatch)

    @asynccontextmanager
    async def _manage_lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        await self._app.aclose()

    async def _authorize_and_dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (path := _get_route_path(scope)) in PUBLIC_PATHS:
            await self._starlette(scope, receive, send)
            return
        # An endpoint bypasses Starlette, whose two middleware layers would otherwise run for each token.
        endpoint = self._endpoints.get(path) if scope["method"] == "POST" else None
        log_entry, tracer = get_log_entry(scope), self._app.tracer
        with tracer.trace_request(path, scope) if tracer and endpoint else nullcontext():
            try:
                log_entry.key_name = self.access.authorize_request(scope)
            except RequestError as error:
                log_entry.error_code = error.code
                body = self._reject_request(scope, error)
                await AsgiResponseWriter(send).finish_response(error.status, body, error.headers)
            else:
                await (endpoint or self._starlette)(scope, receive, send)

    def _reject_request(self, scope: Scope, error: RequestError) -> bytes:
        route, handler_class = _find_route_handler(_get_route_path(scope))
        self._app.metrics.count_request(route, error.status, key_name=get_log_entry(scope).key_name)
        return handler_class.encode_error(error)

    async def _get_health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _get_readiness(self, _: Request) -> Response:
        if any((await self._readiness.check_models()).values()):
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "unavailable"}, 503, {"retry-after": "1"})

    async def _get_metrics(self, _: Request) -> Response:
        metrics = self._app.metrics
        metrics.set_ready(await self._readiness.check_models())
        # It reads the workers' files. Use Starlette's thread pool: the loop's may be busy rendering prompts.
        return Response(await run_in_threadpool(metrics.render_exposition), media_type=METRICS_CONTENT_TYPE)

    async def _handle_unknown_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path = _get_route_path(request.scope)
        known_routes = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in self._routes)
        route_error = RequestError(f"there is no {request.method} {path}; try {known_routes}")
        route_error.status = error.status_code
        route_error = build_management_error(path) or route_error
        return Response(
            self._reject_request(request.scope, route_error),
            route_error.status,
            error.headers,
            media_type="application/json",
        )


def _get_route_path(scope: Scope) -> str:
    """Return the request path relative to the app's mount point."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _find_route_handler(path: str) -> tuple[str, type[RequestHandler]]:
    """Return the route that equals or contains `path`, and its handler class, which determines the error format."""
    default_class = OllamaChatHandler if path.startswith(OLLAMA_PREFIX) else ChatHandler
    for route in sorted(_get_post_routes(), key=len, reverse=True):
        if f"{path}/".startswith(f"{route}/"):
            return route, API_HANDLERS.get(route, default_class)
    return "other", default_class
