"""Model names and descriptions in Ollama's format. Values that only Ollama's own model store has are empty."""

import hashlib
from datetime import UTC, datetime

from tailrace.apis.writer_utils import JsonObject
from tailrace.backends.model_registry import ModelRegistry
from tailrace.backends.served_model import ServedModel

DEFAULT_TAG = ":latest"
# Clients read the context length from `ARCHITECTURE.context_length`, so `model_info` needs an architecture.
_ARCHITECTURE = "tailrace"
_STARTED_AT = datetime.now(UTC).isoformat(timespec="seconds")
_NEVER_EXPIRES = "2999-01-01T00:00:00Z"


def resolve_default_tag(name: str, registry: ModelRegistry) -> str:
    """Return the spelling of `name`, with or without `:latest`, that a model has. An unknown name loses the tag."""
    known_names = {known for model in registry.models for known in (model.name, *model.aliases, *model.adapters)}
    return next((each for each in (name, name + DEFAULT_TAG) if each in known_names), name.removesuffix(DEFAULT_TAG))


def build_model_entry(name: str, served_model: ServedModel) -> JsonObject:
    """Return an entry of `/api/tags`. `name` is the model's name or that of one of its adapters."""
    tagged_name = name if ":" in name else name + DEFAULT_TAG
    return {
        "name": tagged_name,
        "model": tagged_name,
        "modified_at": _STARTED_AT,
        "size": 0,
        "digest": hashlib.sha256(name.encode(errors="replace")).hexdigest(),  # clients use it as the model's id
        "details": _build_details(),
        "capabilities": _list_capabilities(served_model),
    }


def build_running_entry(name: str, served_model: ServedModel) -> JsonObject:
    """Return an entry of `/api/ps`."""
    fields = {"expires_at": _NEVER_EXPIRES, "size_vram": 0, "context_length": served_model.get_context_length(name)}
    return build_model_entry(name, served_model) | fields


def build_model_description(name: str, served_model: ServedModel) -> JsonObject:
    """Return the response of `/api/show`."""
    model_info: JsonObject = {"general.architecture": _ARCHITECTURE, "general.basename": name}
    if context_length := served_model.get_context_length(name):
        model_info[f"{_ARCHITECTURE}.context_length"] = context_length
    return {
        **dict.fromkeys(("modelfile", "parameters", "template"), ""),
        "details": _build_details(),
        "model_info": model_info,
        "capabilities": _list_capabilities(served_model),
        "modified_at": _STARTED_AT,
    }


def _build_details() -> JsonObject:
    empty_fields = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    return {"family": _ARCHITECTURE, "families": [_ARCHITECTURE], **empty_fields}


def _list_capabilities(served_model: ServedModel) -> list[str]:
    """Every chat model has `tools`, since tools are described in the prompt if its template does not render them."""
    if not served_model.supports_chat:
        return ["embedding"]
    optional = {"thinking": served_model.may_reason, "vision": served_model.may_accept_images}
    return ["completion", "tools", *(name for name, is_supported in optional.items() if is_supported)]
