"""Queries a running server for its model. Error messages never include an API key, or a URL that may contain one."""

import re
from contextlib import closing
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Annotated, Literal
from urllib.parse import quote, urlsplit

import msgspec

from tailrace.errors import SetupError

KEY_VARIABLE = "TAILRACE_API_KEY"
TIMEOUT_SECONDS = 10.0

_URL_PATTERN = re.compile(
    r"(?P<origin>https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?)(?P<path>/[^?#]*)?",
    re.ASCII | re.IGNORECASE,
)
_KEY_PATTERN = re.compile(r"[!-~]+")
_MAX_RESPONSE_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class RunningServerInfo:
    url: str  # without /v1, and without characters that a settings file would expand
    model: str  # printable characters only
    context_length: int
    needs_key: bool


class _ServedModelEntry(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(min_length=1)]
    owned_by: Literal["tailrace"]  # vLLM returns the same schema, on the same default port
    max_model_len: Annotated[int, msgspec.Meta(gt=0)] | None  # None until the model has been loaded
    chat_error: str = "the server does not know its context length: restart it with --context-length"


class _ServedModelList(msgspec.Struct):
    data: Annotated[list[_ServedModelEntry], msgspec.Meta(min_length=1)]


def fetch_server_info(url: str, key: str | None, model: str | None = None) -> RunningServerInfo:
    """Query the server at `url` for `model`, or for its default model if `model` is None. Raises `SetupError`."""
    url = _normalize_url(url)
    status, body = _get_models(url, {})  # no key at first, to detect whether one is required
    needs_key = status == HTTPStatus.UNAUTHORIZED
    headers = _build_auth_headers(url, key) if needs_key else {}
    if needs_key:
        status, body = _get_models(url, headers)
    entries = _decode_response(url, status, body, _ServedModelList).data
    entry = entries[0]
    if model or entry.max_model_len is None:  # requesting one model loads it, and also resolves aliases
        status, body = _get_models(url, headers, model or entry.id)
        if status == HTTPStatus.NOT_FOUND:
            names = _replace_unprintable(", ".join(candidate.id for candidate in entries))
            raise SetupError(f"--model: the server has no model of that name; it has {names}")
        entry = _decode_response(url, status, body, _ServedModelEntry)
    if entry.max_model_len is None:
        raise SetupError(f"{_replace_unprintable(entry.chat_error)}. Choose another with --model")
    return RunningServerInfo(url, _replace_unprintable(entry.id), entry.max_model_len, needs_key)


def _replace_unprintable(text: str) -> str:
    """Replace line breaks and control characters with `_`. A model name changed so resolves to the default model."""
    return "".join(character if character.isprintable() else "_" for character in text)


def _normalize_url(text: str) -> str:
    """Return the normalized base URL. In `text`, the scheme and the /v1 suffix are optional."""
    parts = _URL_PATTERN.fullmatch(text if "://" in text else f"http://{text}")
    if not parts or int(parts["port"] or 0) > 65535:
        raise SetupError("--url must be an address such as http://127.0.0.1:8000, with no password or query")
    path = (parts["path"] or "").rstrip("/").removesuffix("/v1")
    return parts["origin"].lower() + quote(path, safe="/%", errors="surrogateescape")


def _build_auth_headers(url: str, key: str | None) -> dict[str, str]:
    if not key:
        raise SetupError(f"the server at {url} needs an API key: set {KEY_VARIABLE}")
    if not _KEY_PATTERN.fullmatch(key):
        raise SetupError("the API key must be printable ASCII characters, with no spaces")
    return {"Authorization": f"Bearer {key}"}


def _get_models(url: str, headers: dict[str, str], name: str = "") -> tuple[int, bytes]:
    """Send GET /v1/models, or /v1/models/{name}, and return the status and the body.

    http.client follows no redirect and uses no proxy, so the API key is sent only to `url`.
    """
    try:
        parts = urlsplit(url)
        connection_class = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(connection_class(parts.netloc, timeout=TIMEOUT_SECONDS)) as connection:
            model_suffix = name and f"/{quote(name, safe='', errors='replace')}"
            connection.request("GET", f"{parts.path}/v1/models{model_suffix}", headers=headers)
            response = connection.getresponse()
            return response.status, response.read(_MAX_RESPONSE_BYTES)
    except TimeoutError:
        timeout_text = f"{TIMEOUT_SECONDS:g} seconds"
        raise SetupError(f"{url} timed out after {timeout_text}: if its model is still loading, try again") from None
    except OSError as error:
        cause = error.strerror or error
        raise SetupError(f"no server answers at {url} ({cause}): start `tailrace serve`, or pass --url") from None
    except HTTPException:
        raise SetupError(f"the server at {url} does not speak HTTP: check --url") from None
    except ValueError:
        raise SetupError(f"--url: {url} has no valid host name or address") from None


def _decode_response[ResponseT](url: str, status: int, body: bytes, response_type: type[ResponseT]) -> ResponseT:
    if status == HTTPStatus.UNAUTHORIZED:
        raise SetupError(f"the server at {url} refused the API key")
    if status == HTTPStatus.FORBIDDEN:
        raise SetupError(f"the server at {url} returned 403: it may need --allow-host for that host name")
    if status != HTTPStatus.OK:
        raise SetupError(f"{url}/v1/models answered with status {status}: check --url")
    try:
        return msgspec.json.decode(body, type=response_type)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise SetupError(f"the server at {url} is not tailrace: pass the --url that `tailrace serve` printed") from None
