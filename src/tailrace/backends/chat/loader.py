"""Builds a `ChatBackend` from the operator's settings. The only upstream request is for the model list."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from msgspec import Struct

from tailrace.backends.chat.backend import ChatBackend
from tailrace.backends.chat.client import ChatAddress, ChatClient
from tailrace.dialects.registry import get_dialect
from tailrace.engines.upstream.errors import NotReadyError, UpstreamError
from tailrace.engines.upstream.sync_client import HttpResponse, retry_until_ready
from tailrace.errors import SetupError, UpstreamUnavailableError
from tailrace.models.config import ModelSource, UpstreamRuntime
from tailrace.repair.aggregation import Json, filter_objects
from tailrace.repair.dialect_markers import get_marker_index

logger = logging.getLogger(__name__)

_CONTEXT_LENGTH_FIELDS = (
    "max_model_len",
    "context_length",
    "context_window",
    "max_context_length",
    "n_ctx",
    "max_input_tokens",
)
_MAX_MODEL_LIST_PAGES = 100
_MODEL_LIST_TIMEOUT_SECONDS = 60


class _ChatModelList(Struct):
    data: Any
    has_more: Any = None
    last_id: Any = None


def load_chat_backend(source: ModelSource, upstream: UpstreamRuntime, *, upstream_default: str = "") -> ChatBackend:
    """Fetch the upstream's model list and return its backend. Blocks, and raises `SetupError`.

    `upstream_default` is the upstream's name for the model that it was started with.
    """
    if source.chat_template:
        raise SetupError("--chat-template does not apply to a chat upstream, which renders its own prompts")
    if source.defaults.history_bytes:
        raise SetupError("--exact-history does not apply to a chat upstream, which renders its own prompts")
    if source.defaults.thinking_budget is not None:
        raise SetupError("--thinking-budget does not apply to a chat upstream, which cannot continue a reply")
    address = ChatAddress.parse(upstream.url, upstream.key, upstream.proxy)
    try:
        listed_models = retry_until_ready(partial(_fetch_model_entries, address), address.base, upstream.wait_seconds)
    except UpstreamError as error:
        error_class = UpstreamUnavailableError if isinstance(error, NotReadyError) else SetupError
        raise error_class(f"--upstream {address.base}: {error}") from None
    pinned_model = address.model or source.name or ""
    if pinned_model and listed_models and pinned_model not in listed_models:
        logger.warning("the upstream does not list the model %s, which every request will use", pinned_model)
    first_model = next(iter(listed_models), "")
    # With several models, none is set for a request that names none: the first listed may be the most expensive.
    model = pinned_model or upstream_default or (first_model if len(listed_models) == 1 or source.served_name else "")
    default_model = model or first_model or "default"
    name = source.served_name or default_model
    entries = {name: listed_models.get(default_model, {})} | {
        id: entry for id, entry in listed_models.items() if not pinned_model and id != default_model
    }
    get_marker_index().precompile_patterns()
    return ChatBackend(
        ChatClient(address),
        name,
        model,
        is_pinned=bool(pinned_model),
        context_lengths={id: source.context_length or _get_context_length(entry) for id, entry in entries.items()},
        known_dialect=get_dialect(source.dialect) if source.dialect else None,
        in_reasoning=upstream.in_reasoning,
        defaults=source.defaults,
        is_public_host=is_public_host(urlsplit(address.base).hostname or ""),
    )


def is_public_host(host: str) -> bool:
    """Return whether `host` resolves only to public addresses. Blocks. An unresolvable name is not public."""
    try:
        return all(ip_address(socket_address[0]).is_global for *_, socket_address in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def _fetch_model_entries(address: ChatAddress) -> dict[str, Json]:
    """Return the model entries of all pages by id, or `{}` if there is no list."""
    entries: list[Json] = []
    after_id = ""
    for _ in range(_MAX_MODEL_LIST_PAGES):
        page_entries, last_id = _fetch_model_page(address, after_id)
        entries += page_entries
        if last_id in ("", after_id):
            break
        after_id = last_id
    return {entry["id"]: entry for entry in entries if isinstance(entry.get("id"), str) and entry["id"]}


def _fetch_model_page(address: ChatAddress, after_id: str) -> tuple[list[Json], str]:
    """Return a page's entries, and its last id if another page follows. Uses a thread, as a loop may be running."""
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(asyncio.run, _request_model_list(ChatClient(address), after_id)).result()
    if response.status == 401:
        raise SetupError("the upstream refused --upstream-key" if address.key else "the upstream needs --upstream-key")
    if response.status in (502, 503, 504):
        raise NotReadyError(f"the upstream is not ready: it answered with {response.status}")
    model_list = response.decode_json(_ChatModelList)
    entries = filter_objects(model_list.data if model_list else response.decode_json(list))
    if not (entries or after_id):
        logger.warning("the upstream lists no model (status %d): if requests fail too, check the URL", response.status)
    return entries, str(
        model_list.last_id or entries[-1].get("id")
    ) if model_list and model_list.has_more and entries else ""


async def _request_model_list(client: ChatClient, after_id: str) -> HttpResponse:
    try:
        with client.translate_errors():
            try:
                return await asyncio.wait_for(client.list_models(after_id), _MODEL_LIST_TIMEOUT_SECONDS)
            except aiohttp.ClientConnectorCertificateError as error:
                reason = getattr(error.certificate_error, "verify_message", "it cannot be verified")
                raise UpstreamError(f"its certificate is refused ({reason}); set SSL_CERT_FILE to trust it") from None
            except aiohttp.ClientSSLError:
                raise UpstreamError("the TLS handshake failed: the upstream does not support HTTPS") from None
            except (aiohttp.ClientConnectorError, TimeoutError) as error:
                target = "--upstream-proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "the upstream"
                raise NotReadyError(f"{target} cannot be reached") from None
    finally:
        await client.aclose()


def _get_context_length(entry: Json) -> int:
    """Return the context length in a model list `entry`, or 0 if it has none."""
    fields = (entry["meta"] if isinstance(entry.get("meta"), dict) else {}) | entry
    return next((fields[name] for name in _CONTEXT_LENGTH_FIELDS if type(fields.get(name)) is int), 0)
