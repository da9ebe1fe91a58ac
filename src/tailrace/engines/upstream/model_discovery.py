"""Discovers an upstream's models, without loading any."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from tailrace.engines.upstream.adapters.base import UpstreamAdapter
from tailrace.engines.upstream.adapters.ollama import OllamaAdapter
from tailrace.engines.upstream.llama_swap import is_llama_swap
from tailrace.engines.upstream.model_list import ModelListEntry, ModelListResponse
from tailrace.engines.upstream.sync_client import SyncClient

_MODEL_LIST_TIMEOUT = 2  # a request may be waiting for the list
_NO_CHAT_FLAGS = frozenset({"--embedding", "--embeddings", "--rerank", "--reranking"})  # llama-server's


@dataclass(frozen=True, slots=True)
class DiscoveredModel:
    names: Sequence[str]  # its name, and then its aliases
    supports_chat: bool  # False if it is known to be an embedding or reranking model


class _ShowCapabilitiesResponse(Struct):
    capabilities: list[str]


def is_multi_model_server(adapter_class: type[UpstreamAdapter], model_list: ModelListResponse) -> bool:
    """Return whether the server has several models, or can gain models while it runs."""
    return (
        model_list.has_multiple_models
        or adapter_class is OllamaAdapter
        or is_llama_swap(model_list)
        or any(entry.status for entry in model_list.entries)
    )


class ModelDiscoverer:
    def __init__(self, client: SyncClient, adapter_class: type[UpstreamAdapter]) -> None:
        self._client = client
        self._adapter_class = adapter_class
        self._ollama_chat_support: dict[str, bool] = {}

    def fetch_models(self) -> list[DiscoveredModel]:
        """Fetch the current model list. Raises `UpstreamError`."""
        return self.extract_models(
            self._client.fetch_required("/v1/models", ModelListResponse, timeout=_MODEL_LIST_TIMEOUT)
        )

    def extract_models(self, model_list: ModelListResponse) -> list[DiscoveredModel]:
        if is_llama_swap(model_list):
            return _extract_swap_models(model_list)
        convert = self._convert_ollama_entry if self._adapter_class is OllamaAdapter else _convert_entry
        return [convert(entry) for entry in model_list.entries if not entry.parent]

    def _convert_ollama_entry(self, entry: ModelListEntry) -> DiscoveredModel:
        if entry.id not in self._ollama_chat_support:
            response = self._client.fetch_optional("/api/show", _ShowCapabilitiesResponse, {"model": entry.id})
            self._ollama_chat_support[entry.id] = response is None or "completion" in response.capabilities
        return DiscoveredModel([entry.id, entry.id.removesuffix(":latest")], self._ollama_chat_support[entry.id])


def _convert_entry(entry: ModelListEntry) -> DiscoveredModel:
    """Convert a list entry. llama-server's router reports each model's flags, which identify embedding models."""
    flags = entry.status.get("args") if isinstance(entry.status, dict) else None
    is_embedding_only = isinstance(flags, list) and any(flag in flags for flag in _NO_CHAT_FLAGS)
    return DiscoveredModel([entry.id, *(entry.aliases or ())], not is_embedding_only)


def _extract_swap_models(model_list: ModelListResponse) -> list[DiscoveredModel]:
    """Convert llama-swap's list. It may also list an alias as an entry, which is omitted since its model has it."""
    models = []
    for entry in model_list.entries:
        metadata = (entry.meta and entry.meta.llamaswap) or {}
        aliases = metadata.get("aliases")
        if metadata.get("type") != "alias":
            models.append(DiscoveredModel([entry.id, *map(str, aliases if isinstance(aliases, list) else ())], True))
    return models
