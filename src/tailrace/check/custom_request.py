"""Loads the user's custom request (`--request`) from a file that holds its JSON body or a record of it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace.check.client import APIS
from tailrace.check.probe_session import DEFAULT_MAX_TOKENS
from tailrace.check.probe_types import JsonObject, ProbeRequest
from tailrace.check.transport import CheckAbortedError
from tailrace.errors import SetupError
from tailrace.records.schema import decode_record, is_record

# The check sets the first two itself. The others would yield several replies, or an asynchronous one.
_OMITTED_FIELDS = ("stream", "stream_options", "n", "background")
_MESSAGES_BLOCK_TYPES = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document")


@dataclass(frozen=True, slots=True)
class CustomRequest:
    api: str
    model: str
    request: ProbeRequest
    notes: tuple[str, ...]  # how it differs from what the user's client sent


def load_custom_request(path: Path, api: str | None) -> CustomRequest:
    """Load the request in `path`. `api` is the value of `--api`, if given. Raises `CheckAbortedError`."""
    data = path.read_bytes()
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckAbortedError(f"{path} is not JSON: {error}") from None
    notes: list[str] = []
    if is_record(body):
        body, recorded_api, notes = _extract_from_record(data, path)
        if api not in (None, recorded_api):
            raise CheckAbortedError(f"{path} is a record of the {recorded_api} API, so leave out --api {api}")
        api = recorded_api
    if not isinstance(body, dict) or not (body.get("messages") or body.get("input")):
        raise CheckAbortedError(f'{path} is neither a record nor a request body: it has no "messages" or "input"')
    if _has_server_side_effects(body):
        raise CheckAbortedError(
            f"the request is sent many times, and the server would act on it each time: remove the MCP tools or the "
            f"conversation from {path}"
        )
    api = api or _guess_api(body)
    sent_body = {name: value for name, value in body.items() if name not in _OMITTED_FIELDS}
    request = _build_probe_request(sent_body, api)
    notes.append(
        f"Your request is sent many times on the {api} API, at temperature 0, with up to {request.max_tokens} tokens."
    )
    notes += [f'Its "{name}" is left out.' for name in _OMITTED_FIELDS[2:] if body.get(name) not in (None, False, 1)]
    return CustomRequest(api, str(body.get("model") or ""), request, tuple(notes))


def _extract_from_record(data: bytes, path: Path) -> tuple[JsonObject, str, list[str]]:
    try:
        record = decode_record(data, str(path))
    except SetupError as error:
        raise CheckAbortedError(str(error)) from None
    api = next((name for name, api in APIS.items() if record.route == f"/v1{api.route}"), None)
    if api is None:
        raise CheckAbortedError(f"{path} is a record of {record.route}, which has no tool calls to check")
    if record.request is None:
        raise CheckAbortedError(f"{path} does not hold its request, which was unread, too long or not a JSON object")
    omitted = (omission.message for omission in record.omitted if omission.member == "request")
    return record.request, api, [f"The record does not hold the request as it was sent: {reason}" for reason in omitted]


def _has_server_side_effects(body: JsonObject) -> bool:
    has_mcp = any(tool.get("type") == "mcp" for tool in _filter_objects(body.get("tools")))
    return has_mcp or bool(body.get("mcp_servers") or body.get("conversation"))


def _guess_api(body: JsonObject) -> str:
    """Infer the API from `body`. One with no Messages-specific field means the same on Chat Completions."""
    if "messages" not in body:
        return "responses"
    blocks = (
        block for message in _filter_objects(body["messages"]) for block in _filter_objects(message.get("content"))
    )
    indicators = (
        body.keys() & {"system", "stop_sequences", "output_config"},
        any("input_schema" in tool for tool in _filter_objects(body.get("tools"))),
        any(block.get("type") in _MESSAGES_BLOCK_TYPES for block in blocks),
    )
    return "messages" if any(indicators) else "chat"


def _build_probe_request(body: JsonObject, api: str) -> ProbeRequest:
    """Extract what the validators need from `body`. An unrecognized field is left for the server to reject."""
    tools = tuple(_iter_tools(body.get("tools")))
    return ProbeRequest(
        json.dumps(body, ensure_ascii=False),
        _get_token_limit(body, api),
        _get_tool_choice(body.get("tool_choice"), tools),
        body.get("parallel_tool_calls") is False
        or _get_nested(body, "tool_choice", "disable_parallel_tool_use") is True,
        tools,
        _get_answer_schema(body),
        custom_body=body,
    )


def _get_token_limit(body: JsonObject, api: str) -> int:
    for field_name in reversed(APIS[api].limit_fields):
        if (limit := body.get(field_name)) in (None, -1):  # -1 is llama-server's "no limit"
            continue
        if not isinstance(limit, int | float) or limit < 1 or limit % 1:
            raise CheckAbortedError(f"the request's {field_name} must be a positive integer, not {json.dumps(limit)}")
        return int(limit)
    return DEFAULT_MAX_TOKENS


def _get_tool_choice(choice: object, tools: tuple[JsonObject, ...]) -> str:
    if (
        name := _get_nested(choice, "name")
        or _get_nested(choice, "function", "name")
        or _get_nested(choice, "custom", "name")
    ):
        return str(name) if any(tool["name"] == name for tool in tools) else "required"  # of a whole namespace
    mode = (
        _get_nested(choice, "allowed_tools", "mode")
        or _get_nested(choice, "mode")
        or _get_nested(choice, "type")
        or choice
    )
    return {"none": "none", "required": "required", "any": "required"}.get(str(mode), "auto")


def _iter_tools(tools: object) -> Iterator[JsonObject]:
    for entry in _filter_objects(tools):
        tool = entry.get("function") or entry.get("custom") or entry
        if entry.get("type") == "namespace":
            yield from _iter_tools(entry.get("tools"))
        elif isinstance(name := _get_nested(tool, "name"), str):
            schema = tool.get("parameters") or tool.get("input_schema") or {}
            yield {"name": name, "parameters": schema, "strict": tool.get("strict") is True}


def _get_answer_schema(body: JsonObject) -> JsonObject | None:
    """Return the response schema, if it must be enforced. OpenAI's APIs guarantee that only with `strict`."""
    for format_config in (_get_nested(body, "response_format", "json_schema"), _get_nested(body, "text", "format")):
        if _get_nested(format_config, "strict") is True and isinstance(schema := format_config.get("schema"), dict):
            return schema
    schema = _get_nested(body, "output_config", "format", "schema") or _get_nested(body, "output_format", "schema")
    return schema if isinstance(schema, dict) else None


def _get_nested(value: Any, *field_names: str) -> Any:
    for field_name in field_names:
        value = value.get(field_name) if isinstance(value, dict) else None
    return value


def _filter_objects(value: object) -> list[JsonObject]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
