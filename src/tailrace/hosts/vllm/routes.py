"""Mounts tailrace's app in vLLM's, sharing vLLM's API keys, CORS rules, metrics registry and log handlers."""

import hmac
import logging
from argparse import Namespace
from typing import Any

from prometheus_client import REGISTRY
from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs

from tailrace.backends.model_registry import ModelRegistry
from tailrace.hosts.vllm.options import PluginOptions
from tailrace.server import request_log
from tailrace.server.app import API_HANDLERS, create_app
from tailrace.server.auth import AccessPolicy, ForbiddenError
from tailrace.server.store_routes import STORE_OPERATIONS
from tailrace.server.websocket import WEBSOCKET_PATH

# vLLM's completions route does no parsing and accepts more options, so it is not replaced.
# Ollama's routes are not added, because vLLM checks its API key only under /v1.
REPLACED_PATHS = tuple(path for path in API_HANDLERS if path.startswith("/v1/") and path != "/v1/completions")


class PluginRoutes:
    """Takes over `REPLACED_PATHS` from vLLM on construction. Call `start_serving` before the first request."""

    def __init__(self, vllm_app: Any) -> None:
        self.__name__ = "tailrace"  # vLLM logs the name of a WebSocket route's endpoint
        self._vllm_app = vllm_app
        other_routes = [route for route in vllm_app.router.routes if getattr(route, "path", None) not in REPLACED_PATHS]
        # Insert first: FastAPI may keep vLLM's routes in a nested router, which the filter above does not reach.
        vllm_app.router.routes[:] = [
            *(Route(path, self, methods=["POST"]) for path in REPLACED_PATHS),
            *(Route(path, self, methods=list(operations)) for path, operations in STORE_OPERATIONS.items()),
            WebSocketRoute(WEBSOCKET_PATH, self),
            *other_routes,
        ]

    def start_serving(self, registry: ModelRegistry, options: PluginOptions) -> None:
        vllm_app = self._vllm_app
        keys = tuple(key for key in vllm_app.state.args.api_key or [envs.VLLM_API_KEY] if key)
        self._app = create_app(
            registry,
            _VllmAccessPolicy(),
            options.limits,
            reasoning_field=options.reasoning_field,
            records=options.build_record_settings(keys),
            store=options.store_settings,
        )
        if options.store_settings.location:
            self._app.store.open_database()
        self._model_name = registry.models[0].name
        self._update_readiness()
        self._app.metrics.register_with(REGISTRY)
        if keys:
            # vLLM adds middleware after attaching plugins, so its authentication can be wrapped only now.
            vllm_app.middleware_stack = _accept_api_key_header(
                vllm_app.middleware_stack or vllm_app.build_middleware_stack(), keys
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._vllm_app.state
        load_increment = int(state.enable_server_load_tracking and scope["type"] == "http")  # reported by /load
        state.server_load_metrics += load_increment
        try:
            await self._app(scope, receive, send)
        finally:
            state.server_load_metrics -= load_increment
            self._update_readiness()

    def _update_readiness(self) -> None:
        """Update the readiness gauge. vLLM serves /metrics, so the gauge cannot be updated on each scrape."""
        self._app.metrics.set_ready({self._model_name: not self._vllm_app.state.engine_client.errored})


class _VllmAccessPolicy(AccessPolicy):
    """vLLM checks the API key and handles preflights.

    A cross-origin form post needs no preflight, so it is rejected here, as on vLLM's routes.
    """

    def authorize_request(self, scope: Scope) -> str:
        headers = Headers(scope=scope)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if "origin" in headers and media_type != "application/json":
            raise ForbiddenError("a web page must send its request as application/json", code="origin_not_allowed")
        return ""


def _accept_api_key_header(app: ASGIApp, keys: tuple[str, ...]) -> ASGIApp:
    """Wrap `app` to copy a valid `x-api-key` over the Bearer token, which is the only credential that vLLM reads."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        api_key = Headers(scope=scope).get("x-api-key", "") if scope["type"] != "lifespan" else ""
        if any(hmac.compare_digest(api_key.encode(), key.encode()) for key in keys):
            MutableHeaders(scope=scope)["authorization"] = f"Bearer {api_key}"
        await app(scope, receive, send)

    return handle_request


def configure_logging(args: Namespace) -> None:
    """Make tailrace's logger use vLLM's handlers, format and level."""
    tailrace_logger, vllm_logger = logging.getLogger("tailrace"), logging.getLogger("vllm")
    tailrace_logger.handlers, tailrace_logger.propagate = vllm_logger.handlers, vllm_logger.propagate
    tailrace_logger.setLevel(vllm_logger.level)
    if args.disable_uvicorn_access_log:
        request_log.logger.setLevel(logging.WARNING)
