"""Sends one probe request to the server, and parses the response."""

import json
import re
from dataclasses import replace

from tailrace.check.chat import CHAT
from tailrace.check.faults import Fault
from tailrace.check.messages import MESSAGES
from tailrace.check.probe_types import JsonObject, ProbeReply, ProbeRequest, coerce_string
from tailrace.check.responses import RESPONSES
from tailrace.check.transport import (
    KEY_VARIABLE,
    CheckAbortedError,
    CheckTransport,
    RateLimitPolicy,
    read_body,
    read_sse_frames,
)

APIS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}

_TRUNCATION_PLACEHOLDER = re.compile(r'\{"tailrace_error": "[^"]*token limit[^"]*"\}')
_MALFORMED_RESPONSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class CheckClient:
    def __init__(
        self,
        url: str,
        api: str = "chat",
        model: str | None = None,
        key: str | None = None,
        *,
        suggested_model: str = "",
        retry_policy: RateLimitPolicy | None = None,
    ) -> None:
        """If `model` is None, use `suggested_model` if the server lists it or lists no models."""
        self._api = APIS[api]
        self._transport = CheckTransport(url, self._api, key, retry_policy or RateLimitPolicy())
        self.url, self.api = self._transport.url, api
        try:
            owners = self._list_models(is_required=not (model or suggested_model))
        except CheckAbortedError:
            if not model:
                raise
            owners = {}  # the list only selects which server's flags the remedies name
        self.model = model or _choose_model(list(owners), suggested_model)
        self.owner = owners.get(self.model) or next(iter(owners.values()), "")
        self.request_count = 0

    def send_request(self, request: ProbeRequest, *, stream: bool) -> ProbeReply:
        self.request_count += 1
        reply = _convert_placeholder_to_truncation(self._fetch_reply(request, stream))
        if not reply.is_error and not reply.finish_reason:
            reply.wire_faults[Fault.NO_FINISH] = "the reply ends without one"
        redact = self._transport.redact_key
        return replace(
            reply,
            error=redact(reply.error),
            wire_faults={fault: redact(evidence) for fault, evidence in reply.wire_faults.items()},
        )

    def format_curl(self, request: ProbeRequest, *, stream: bool) -> str:
        return self._transport.format_curl(self._build_body(request, stream))

    def _build_body(self, request: ProbeRequest, stream: bool) -> JsonObject:
        mode = {"stream": True, **self._api.stream_fields} if stream else {"stream": False}
        settings = {"model": self.model, **mode, "temperature": 0}
        if (custom_body := request.custom_body) is None:
            return settings | self._api.build_body(request)
        limit_fields = [
            field_name for field_name in self._api.limit_fields if field_name in custom_body
        ] or self._api.limit_fields[:1]
        return custom_body | settings | dict.fromkeys(limit_fields, request.max_tokens)

    def _fetch_reply(self, request: ProbeRequest, stream: bool) -> ProbeReply:
        with self._transport.send_request(self._api.route, self._build_body(request, stream)) as response:
            if response.status != 200:
                return ProbeReply(status=response.status, error=f"HTTP {response.status}: {read_body(response)}")
            received = read_sse_frames(response) if stream else read_body(response)
        try:
            if isinstance(received, str):
                return self._api.parse_response(json.loads(received))
            if not received:
                raise ValueError("the stream has no events")
            return self._api.parse_stream(received)
        except _MALFORMED_RESPONSE_ERRORS as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            return ProbeReply(
                status=500, error=f"{Fault.UNREADABLE.title}: {reason}", wire_faults={Fault.UNREADABLE: reason}
            )

    def _list_models(self, *, is_required: bool) -> dict[str, str]:
        """Return the `owned_by` value of each model, by name."""
        with self._transport.send_request("/models") as response:
            status, body = response.status, read_body(response)
        try:
            owners = {coerce_string(entry["id"]): str(entry.get("owned_by")) for entry in json.loads(body)["data"]}
        except _MALFORMED_RESPONSE_ERRORS:
            owners = {}
        if is_required and status in (401, 403):
            raise CheckAbortedError(f"{self.url} answers {status}: give its key with --api-key or {KEY_VARIABLE}")
        if is_required and not owners:
            raise CheckAbortedError(f"{self.url}/models lists no model (HTTP {status}): check the URL, or give --model")
        return owners


def _convert_placeholder_to_truncation(reply: ProbeReply) -> ProbeReply:
    """Treat the placeholder that tailrace sends for a truncated call as a withheld call, and the reply as truncated."""
    if reply.calls and _TRUNCATION_PLACEHOLDER.fullmatch(reply.calls[-1].canonical_form[1]):
        return replace(reply, calls=reply.calls[:-1], finish_reason="length")
    return reply


def _choose_model(names: list[str], suggested: str) -> str:
    if len(names) == 1:
        return names[0]
    if suggested in names or not names:
        return suggested
    raise CheckAbortedError(f"the server has {len(names)} models: give --model, one of {', '.join(names[:10])}")
