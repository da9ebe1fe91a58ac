"""`/v1/models`, with the fields that the OpenAI and Anthropic SDKs each require, and llama-server's `/props`."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tailrace.apis.serialization import encode_openai_error
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.served_model import ServedModel
from tailrace.errors import ReplyError, RequestError


class ModelListRoutes:
    def __init__(self, registry: ModelRegistry) -> None:
        self.routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{id:path}", self._get_model),
            Route("/props", self._get_properties),
        ]
        self._registry = registry
        self._started_at = datetime.now(UTC)

    async def _list_models(self, _: Request) -> Response:
        """List the models without loading any, so a model that has not been used has no context length."""
        await self._registry.refresh()
        entries = [
            self._build_entry(name, model) for model in self._registry.models for name in (model.name, *model.adapters)
        ]
        first_id, last_id = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
        return JSONResponse(
            {"object": "list", "data": entries, "has_more": False, "first_id": first_id, "last_id": last_id}
        )

    async def _get_model(self, request: Request) -> Response:
        """Load and describe one model. If it does not support chat, `chat_error` gives the reason."""
        if not (name := request.path_params["id"]):
            return await self._list_models(request)
        served_model = await self._registry.find_model(name)
        if served_model is None:
            not_found_error = RequestError("there is no such model; GET /v1/models lists them", code="model_not_found")
            return Response(encode_openai_error(not_found_error), 404, media_type="application/json")
        error_fields = {}
        try:
            await served_model.get_backend()
        except ReplyError as error:
            error_fields = {"chat_error": str(error)}
        return JSONResponse(
            self._build_entry(name if name in served_model.adapters else served_model.name, served_model) | error_fields
        )

    async def _get_properties(self, request: Request) -> Response:
        """Relay llama-server's properties. Only GET is routed, and no query parameter of the client is forwarded."""
        try:
            served_model = (await self._registry.select_model(request.query_params.get("model", ""))).served_model
            body = await served_model.fetch_properties()
        except ReplyError as error:
            return Response(encode_openai_error(error), error.status, dict(error.headers), "application/json")
        if body is None:
            route_error = RequestError("/props needs llama-server as the --upstream", code="unsupported_route")
            return Response(encode_openai_error(route_error), 404, media_type="application/json")
        return Response(body, media_type="application/json")

    def _build_entry(self, name: str, served_model: ServedModel) -> dict[str, Any]:
        context_length = served_model.get_context_length(name) or None
        return {
            "id": name,
            "object": "model",
            "created": int(self._started_at.timestamp()),
            "owned_by": "tailrace",
            "type": "model",
            "display_name": name,
            "created_at": self._started_at.isoformat(timespec="seconds"),
            "lifecycle": "active",
            "max_model_len": context_length,
            "max_input_tokens": context_length,
        }
