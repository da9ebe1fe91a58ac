"""Detects an upstream's server type, and selects one of its models."""

from typing import Any

from msgspec import Struct

from tailrace.engines.upstream.adapters.base import UpstreamAdapter
from tailrace.engines.upstream.adapters.llamacpp import LlamaCppAdapter
from tailrace.engines.upstream.adapters.ollama import OllamaAdapter
from tailrace.engines.upstream.adapters.sglang import SGLangAdapter
from tailrace.engines.upstream.adapters.tensorfold import TensorFoldAdapter
from tailrace.engines.upstream.adapters.vllm import VllmAdapter
from tailrace.engines.upstream.adapters.vllm_mlx import VllmMlxAdapter
from tailrace.engines.upstream.llama_swap import is_llama_swap, load_swap_model
from tailrace.engines.upstream.model_list import ModelListEntry, ModelListResponse
from tailrace.engines.upstream.sync_client import HttpResponse, SyncClient
from tailrace.errors import ChatOnlyError, SetupError

ADAPTERS_BY_KIND: dict[str, type[UpstreamAdapter]] = {
    adapter.kind: adapter
    for adapter in (VllmAdapter, SGLangAdapter, LlamaCppAdapter, OllamaAdapter, VllmMlxAdapter, TensorFoldAdapter)
}


class _VersionResponse(Struct):
    version: str
    server: str = ""  # set by tailrace, which also serves Ollama's API


class _OpenApiDocument(Struct):
    paths: dict[str, Any]


def create_adapter(client: SyncClient, kind: str | None, model_source: str | None) -> UpstreamAdapter:
    adapter_class, model_list = detect_server(client, kind)
    name = client.address.model
    if is_llama_swap(model_list):
        client = load_swap_model(client, model_list, model_source)
        adapter_class, model_list = detect_server(client, kind)
        name = client.address.model if model_list.has_multiple_models else ""
    model = adapter_class.ensure_loaded(client, model_list.select_model(name, model_source))
    return adapter_class(client, model_list, model)


def detect_server(client: SyncClient, kind: str | None) -> tuple[type[UpstreamAdapter], ModelListResponse]:
    """Return the adapter class and the model list, without loading a model.

    For llama-swap it is the class of its usual server, since each model's own type is known only once it is loaded.
    """
    if kind is not None and kind not in ADAPTERS_BY_KIND:
        raise SetupError(f"--upstream-kind must be one of {', '.join(ADAPTERS_BY_KIND)}, or chat")
    response = client.send_request("/v1/models")
    model_list = response.decode_json(ModelListResponse)
    if model_list is None:
        client.raise_if_starting(response)
        is_fully_specified = kind and client.address.model  # both values were given explicitly
        if not is_fully_specified or response.status in (401, 403):
            raise SetupError(_describe_model_list_error(client, response))
        model_list = ModelListResponse([ModelListEntry(client.address.model, is_listed=False)])
    if is_llama_swap(model_list):
        return ADAPTERS_BY_KIND[kind or LlamaCppAdapter.kind], model_list
    reported_kind = next((entry.owned_by for entry in model_list.entries if entry.owned_by in ADAPTERS_BY_KIND), None)
    if reported_kind is None:
        _reject_chat_only_servers(client, response, model_list)
    elif kind not in (None, reported_kind):
        raise SetupError(f"the upstream identifies itself as {reported_kind}, but --upstream-kind is {kind}")
    return ADAPTERS_BY_KIND[kind or reported_kind or _detect_kind_by_routes(client)], model_list


def _detect_kind_by_routes(client: SyncClient) -> str:
    if version := client.fetch_optional("/api/version", _VersionResponse):
        if version.server == "tailrace":
            raise ChatOnlyError(
                "the upstream is another tailrace server, which parses its model's output itself: "
                "pass the URL of that server's engine instead"
            )
        return OllamaAdapter.kind
    raise SetupError(
        f"the upstream's server type cannot be detected: pass --upstream-kind with one of "
        f"{', '.join(ADAPTERS_BY_KIND)}, "
        "or with chat for any other server that has Chat Completions"
    )


def _reject_chat_only_servers(client: SyncClient, response: HttpResponse, model_list: ModelListResponse) -> None:
    """Raise `ChatOnlyError` for mlx_lm.server and `transformers serve`, whose completions routes only seem to work."""
    if response.server.startswith("BaseHTTP/") and not any(entry.owned_by for entry in model_list.entries):
        raise ChatOnlyError(
            "the upstream looks like mlx_lm.server, which removes calls and reasoning from its output: "
            "run the model in tailrace instead, with `tailrace serve MODEL --engine mlx`",
            default="default_model",
        )
    api = client.fetch_optional("/openapi.json", _OpenApiDocument)
    if api and {"/load_model", "/reset"} <= api.paths.keys():
        raise ChatOnlyError(
            "the upstream looks like `transformers serve`, which drops special tokens from its output: "
            "run the model in tailrace instead, with `tailrace serve MODEL --engine transformers`"
        )


def _describe_model_list_error(client: SyncClient, response: HttpResponse) -> str:
    if response.status in (401, 403):
        return "the upstream refused --upstream-key" if client.address.key else "the upstream needs --upstream-key"
    if response.status >= 500:
        return f"the upstream gives no list of models: {client.describe_error(response)}"
    return (
        f"the upstream gives no list of models at /v1/models (status {response.status}): "
        "check the URL, or pass --upstream 'URL#NAME' and --upstream-kind"
    )
