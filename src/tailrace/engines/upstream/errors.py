"""Translates upstream failures into errors for the client."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tailrace.errors import EngineError, ReplyError, RequestError
from tailrace.repair.aggregation import filter_objects, is_error_chunk

_CONTEXT_OVERFLOW_WORDINGS = (
    r"context[ _](?:length|size|window|limit)",
    r"maximum (?:model|allowed|input|prompt) length",
    r"input_tokens",
    r"(?:prompt|input)(?: is)? too long",  # Anthropic, Bedrock
    r"maximum number of tokens allowed",  # Gemini
    r"current length is",  # Cerebras
    r"input tokens exceed",  # OpenAI
    r"too many (?:input )?tokens",  # Cohere, Bedrock
    r"`inputs` tokens \+ `max_new_tokens`",  # TGI
    r"exceeded model token limit",  # Moonshot
    r"reduce the length of the messages",  # Groq
)
_CONTEXT_OVERFLOW_PATTERN = re.compile("|".join(_CONTEXT_OVERFLOW_WORDINGS), re.IGNORECASE)
_RETRY_HEADER_PATTERNS = {  # the headers that control the retries of the OpenAI and Anthropic SDKs
    "retry-after": re.compile(r"[0-9.]{1,10}|\w{3}, \d\d \w{3} \d{4} [\d:]{8} GMT", re.ASCII),
    "retry-after-ms": re.compile("[0-9.]{1,13}"),
    "x-should-retry": re.compile("true|false"),
}
_MASKED_KEY_PATTERN = re.compile(r"[\w-]{1,32}\*{3,}[\w*-]*")  # e.g. `sk-ab***cd`, which still leaks part of the key
_MAX_SCANNED_LENGTH = 2**16
_MAX_REDACTED_LENGTH = 1000
_MAX_MESSAGE_LENGTH = 400


class UpstreamError(EngineError):
    """The upstream is unreachable, returned an error, or disconnected."""

    status = 502


class UpstreamTimeoutError(UpstreamError):
    status = 504


class NotReadyError(UpstreamError):
    """The upstream may still be starting: it does not accept connections, or reports that it is not ready."""


class UpstreamBusyError(EngineError):
    """The upstream is rate limiting."""

    status = 429

    def __init__(self, message: str, retry_headers: Mapping[str, str]) -> None:
        super().__init__(message, code="rate_limit_exceeded")
        self.headers = tuple({"retry-after": "1", **retry_headers}.items())


class UpstreamResponseError(Exception):
    """A raw upstream error: the body of a failed response, or an error event in a stream, which has no status.

    `is_explicit` is true if the upstream marked `body` as an error. Otherwise it may be only an unrecognized event.
    """

    def __init__(
        self,
        body: bytes,
        status: int | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        is_explicit: bool = False,
    ) -> None:
        super().__init__()  # the body may contain a key or a prompt, so keep it out of tracebacks
        value = _decode_json_or_text(body)
        fields, is_nested = _get_error_fields(value)
        self.is_explicit = is_explicit or is_error_chunk(value)
        self.error_fields: dict[str, str] = {  # from an error object in OpenAI's format
            name: fields[name] for name in ("code", "param") if is_nested and isinstance(fields.get(name), str)
        }
        self.message = ": ".join(filter(None, (_extract_message(fields), _extract_provider_message(fields))))
        has_overflow_wording = bool(
            _CONTEXT_OVERFLOW_PATTERN.search(f"{self.message} {[fields.get(n) for n in ('type', 'code', 'param')]}")
        )
        self.status = status or _infer_status(fields, is_request_error=has_overflow_wording)
        self.is_context_overflow = has_overflow_wording and self.status != 429  # rate limits also count tokens
        self.retry_headers = {
            name: text
            for name, pattern in _RETRY_HEADER_PATTERNS.items()
            if pattern.fullmatch(text := (headers or {}).get(name, ""))
        }

    def get_redacted_message(self, secrets: Sequence[str]) -> str:
        """Return the upstream's message, truncated and with `secrets` redacted."""
        return _truncate_message(redact_secrets(self.message, secrets)) or "no reason given"

    def convert_to_client_error(self, secrets: Sequence[str]) -> ReplyError:
        """Return the client error. The upstream's message may quote the prompt, so it follows a colon: logs omit it."""
        if self.status in (401, 403):
            return UpstreamError("the upstream refused this server's key, so its operator should check --upstream-key")
        message = self.get_redacted_message(secrets)
        if self.status in (400, 413, 422):
            if self.is_context_overflow:
                return create_context_overflow_error(message)
            return RequestError(f"the upstream refused the request: {message}")
        if self.status == 429:
            return UpstreamBusyError(f"the upstream is busy: {message}", self.retry_headers)
        error_class = UpstreamTimeoutError if self.status in (408, 504) else UpstreamError
        return error_class(f"the upstream failed with {self.status}: {message}")


def create_context_overflow_error(message: str) -> RequestError:
    """Return the error for a prompt that exceeds the context. Agents match its prefix to trigger history compaction."""
    return RequestError(f"prompt is too long: {message}", param="messages", code="context_length_exceeded")


def redact_secrets(error_text: str, secrets: Sequence[str]) -> str:
    """Replace `secrets` and partially masked keys with `[key]`, and truncate to `_MAX_REDACTED_LENGTH` characters.

    Use it only on error text. Model output is never redacted, since that would corrupt a call's arguments.
    """
    return replace_secrets(error_text[:_MAX_SCANNED_LENGTH], secrets)[:_MAX_REDACTED_LENGTH]


def replace_secrets(error_text: str, secrets: Sequence[str]) -> str:
    """Replace `secrets` and partially masked keys with `[key]`, without truncating."""
    for secret in secrets:
        error_text = error_text.replace(secret, "[key]")
    return _MASKED_KEY_PATTERN.sub("[key]", error_text)


def is_valid_output(payload: bytes) -> bool:
    """Return whether `payload` is a JSON object or array that is not an error."""
    value = _decode_json_or_text(payload)
    return isinstance(value, dict | list) and not is_error_chunk(value)


def _decode_json_or_text(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")


def _get_error_fields(value: Any) -> tuple[dict[str, Any], bool]:
    """Return the error's fields, and whether they were under `error`. `value` may also be a flat object or text."""
    value = next(filter(is_error_chunk, filter_objects(value)), value)  # Gemini wraps its error in a list
    nested_error = value.get("error") if isinstance(value, dict) else None
    if isinstance(nested_error, str | bool) and isinstance(value.get("message"), str):  # `error` is only a label
        return value, False
    value = nested_error or value
    return (value if isinstance(value, dict) else {"message": value}), bool(nested_error)


def _extract_message(fields: dict[str, Any]) -> str:
    message = fields.get("message") or fields.get("detail")
    if isinstance(message, dict):  # Mistral's `message.detail`
        message = message.get("detail") or message.get("message")
    if isinstance(message, list):  # FastAPI's format, whose items also contain the invalid input
        return "; ".join(f"{item.get('loc', '')} {item['msg']}" for item in filter_objects(message) if "msg" in item)
    return message if isinstance(message, str) else ""


def _extract_provider_message(fields: dict[str, Any]) -> str:
    """Return the message of the provider's error, which OpenRouter nests in `metadata.raw`."""
    metadata = fields.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    value = _decode_json_or_text(raw.encode(errors="replace")) if isinstance(raw, str) else raw
    return _extract_message(_get_error_fields(value)[0])


def _infer_status(fields: dict[str, Any], *, is_request_error: bool) -> int:
    if isinstance(code := fields.get("code"), int):
        return code
    if "rate_limit" in f"{fields.get('type')} {code}":
        return 429
    return 400 if is_request_error or fields.get("type") == "invalid_request_error" else 500


def _truncate_message(message: str) -> str:
    return " ".join(message[:_MAX_MESSAGE_LENGTH].split()) + (" ..." if len(message) > _MAX_MESSAGE_LENGTH else "")
