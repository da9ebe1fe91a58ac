"""The response of an upstream's `/v1/models` route, which every server type has."""

from typing import Any

from msgspec import Struct

from tailrace.errors import SetupError


class ModelSizes(Struct):
    n_vocab: int = 0
    n_params: int = 0
    llamaswap: dict[str, Any] | None = None  # llama-swap's metadata, which it lists instead of sizes


class ModelListEntry(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None  # the directory or Hub name that it was loaded from
    parent: str | None = None  # set on a LoRA adapter
    max_model_len: int | None = None
    context_length: int | None = None
    capabilities: Any = None  # the format varies by server type
    meta: ModelSizes | None = None
    status: Any = None  # set by a router that loads models on demand
    aliases: list[str] | None = None
    is_listed: bool = True  # False if the operator specified it


class ModelListResponse(Struct):
    data: list[ModelListEntry] | None  # null on an Ollama with no models

    @property
    def entries(self) -> list[ModelListEntry]:
        return self.data or []

    @property
    def has_multiple_models(self) -> bool:
        """Whether there are several distinct models, not counting aliases or LoRA adapters."""
        return len({entry.root or entry.id for entry in self.entries if not entry.parent}) > 1

    def select_model(self, requested_name: str, model_source: str | None) -> ModelListEntry:
        """Return the model named in the URL, otherwise the only model, otherwise the one loaded from MODEL."""
        if requested_name:
            matches = [entry for entry in self.entries if entry.id in (requested_name, f"{requested_name}:latest")]
        else:
            matches = [entry for entry in self.entries if not entry.parent]
            if self.has_multiple_models:
                matches = [entry for entry in matches if model_source and model_source in (entry.id, entry.root)]
        if matches:
            return matches[0]
        if not self.entries:
            raise SetupError("the upstream lists no model")
        names = ", ".join(entry.id for entry in self.entries)
        problem = f"has no model {requested_name}" if requested_name else "has several models"
        raise SetupError(f"the upstream {problem}: pass --upstream 'URL#NAME' with one of {names}")

    def get_lora_names(self, model: ModelListEntry) -> list[str]:
        return [entry.id for entry in self.entries if entry.parent and entry.id != model.id]
