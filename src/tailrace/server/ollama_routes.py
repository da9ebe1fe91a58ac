"""The routes of Ollama's API that select no model: the model lists, the version, and model management."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tailrace.apis.ollama.models import build_model_entry, build_running_entry
from tailrace.backends.model_registry import ModelRegistry
from tailrace.errors import RequestError

OLLAMA_PREFIX = "/api/"
# Clients enable features by Ollama's version, so this is the release that the API was tested against.
_COMPATIBLE_VERSION = "0.24.0"
_MANAGEMENT_ROUTES = frozenset({"pull", "push", "create", "copy", "delete", "blobs"})


class UnsupportedManagementError(RequestError):
    status = 501


def build_management_error(path: str) -> RequestError | None:
    """Return the error for `path` if it is one of Ollama's model management routes."""
    route = path.removeprefix(OLLAMA_PREFIX).partition("/")[0]
    if route not in _MANAGEMENT_ROUTES:
        return None
    return UnsupportedManagementError(
        f"{OLLAMA_PREFIX}{route} is not supported: tailrace does not manage models. GET /api/tags lists those it serves"
    )


class OllamaRoutes:
    def __init__(self, registry: ModelRegistry) -> None:
        self.routes = [
            Route("/api/tags", self._list_models),
            Route("/api/ps", self._list_running_models),
            Route("/api/version", self._get_version),
        ]
        self._registry = registry

    async def _list_models(self, _: Request) -> Response:
        await self._registry.refresh()
        models = self._registry.models
        entries = [build_model_entry(name, model) for model in models for name in (model.name, *model.adapters)]
        return JSONResponse({"models": entries})

    async def _list_running_models(self, _: Request) -> Response:
        models = [model for model in self._registry.models if model.is_loaded]
        entries = [build_running_entry(name, model) for model in models for name in (model.name, *model.adapters)]
        return JSONResponse({"models": entries})

    async def _get_version(self, _: Request) -> Response:
        """`server` lets server detection distinguish this server from Ollama."""
        return JSONResponse({"version": _COMPATIBLE_VERSION, "server": "tailrace"})
