"""Maps a client's namespaced, custom and search tools to the flat list of functions that a model supports.

The tool `read` in the namespace `files` becomes `files__read`. A custom tool takes raw text, so it becomes a function
with one string argument, and `CustomInputDecoder` extracts the text: the deltas `{"input": "a\\` and `nb"}` yield `a`,
then a newline and `b`. An escape sequence split across deltas is buffered until it is complete. Arguments with any
other prefix are not streamed, and are validated when the call ends.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tailrace.parsing.events import Notice

TOOL_SEARCH_NAME = "tool_search"  # a client-executed tool search has no name in the request

_INPUT_PREFIX = re.compile(r'\{\s*"input"\s*:\s*"')
_MAX_PREFIX_LENGTH = 256
# Matches complete characters of a JSON string. A high surrogate matches only once the text after it is known.
_COMPLETE_CHARACTERS = re.compile(
    r"""(?: [^"\\]+ | \\[^u] | \\u(?![dD][89abAB])\w{4}
          | \\u\w{4} (?: \\u[dD][c-fC-F]\w{2} | (?= [^\\] | \\[^u] | \\u(?![dD][c-fC-F])\w{4} ) )
        )*+""",
    re.VERBOSE,
)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class ClientTool:
    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "search"] = "function"


def flatten_tool_name(name: str, namespace: str | None) -> str:
    """Return the function name that the model sees. It is independent of other tools, so it is stable across turns.

    The separator is not a dot: several dialects end a name at a dot, or drop the prefix before it.
    """
    return f"{namespace}__{name}" if namespace else name


def is_client_search(tool: Mapping[str, Any]) -> bool:
    return tool.get("type") == "tool_search" and tool.get("execution") == "client"


def index_tools_by_flat_name(tools: Iterable[Mapping[str, Any]], namespace: str | None = None) -> dict[str, ClientTool]:
    tools_by_name: dict[str, ClientTool] = {}
    for tool in tools:
        tool_type = tool.get("type") or "function"
        if tool_type == "namespace":
            tools_by_name |= index_tools_by_flat_name(tool.get("tools") or (), tool["name"])
        elif tool_type in ("function", "custom"):
            tools_by_name[flatten_tool_name(tool["name"], namespace)] = ClientTool(
                tool["name"], namespace, "custom" if tool_type == "custom" else "function"
            )
        elif is_client_search(tool):
            tools_by_name[flatten_tool_name(TOOL_SEARCH_NAME, namespace)] = ClientTool(
                TOOL_SEARCH_NAME, namespace, "search"
            )
    return tools_by_name


class CustomInputDecoder:
    """Incrementally decodes the `input` string from a custom tool call's JSON arguments."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._sent: list[str] = []
        self._buffer = ""
        self._in_string = False
        self._is_streaming = True

    def feed(self, arguments: str) -> str:
        self._arguments.append(arguments)
        if not self._is_streaming:
            return ""
        self._buffer += arguments
        if not self._in_string:
            prefix_match = _INPUT_PREFIX.match(self._buffer, 0, _MAX_PREFIX_LENGTH)
            if not prefix_match:
                self._is_streaming = len(self._buffer) < _MAX_PREFIX_LENGTH
                return ""
            self._in_string, self._buffer = True, self._buffer[prefix_match.end() :]
        match = _COMPLETE_CHARACTERS.match(self._buffer)
        assert match  # the pattern also matches ""
        self._buffer = self._buffer[match.end() :]
        self._is_streaming = not self._buffer.startswith('"')
        self._sent.append(_replace_lone_surrogates(json.loads(f'"{match[0]}"')))
        return self._sent[-1]

    def finish(self, notices: list[Notice]) -> str | None:
        """Return the unsent text of a complete call, or None if its arguments do not identify one input string."""
        arguments, sent = "".join(self._arguments), "".join(self._sent)
        fields = json.loads(arguments)
        text = next(iter(fields.values())) if len(fields) == 1 else fields.get("input")
        if not isinstance(text, str) or not (text := _replace_lone_surrogates(text)).startswith(sent):
            message = "A custom tool takes one string as its input, but the call's arguments do not contain one."
            notices.append(Notice("invalid_call", arguments, message))
            return None
        if list(fields) != ["input"]:
            message = "A custom tool's arguments were not exactly `input`, so one string in them was used as the input."
            notices.append(Notice("drift", arguments, message))
        return text[len(sent) :]


def _replace_lone_surrogates(text: str) -> str:
    """Replace lone surrogates with U+FFFD, since a strict JSON parser would reject the entire event."""
    return _LONE_SURROGATE.sub("\ufffd", text)
