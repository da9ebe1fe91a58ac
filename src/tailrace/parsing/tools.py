"""The tools that a request offers, and the subset that `tool_choice` allows.

Each API has its own format for `tools` and `tool_choice`, and the public `Parser` accepts all of them. They are
normalized here into a `ToolSet` and a `ToolChoice`, so that the rest of the parser is independent of the API.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tailrace.parsing.schema import Schema

type Tool = Mapping[str, Any]
ChoiceMode = Literal["auto", "none", "required"]
type WireToolChoice = str | Mapping[str, Any] | None  # in any API's format

_NAMESPACE_END = re.compile(r"[.:/]")
CUSTOM_TOOL_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_MAPPING_TYPES = (dict, Mapping)  # `dict` first, as testing for an abstract class is slow


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """Whether the model may or must call a tool, and which tools it may call."""

    mode: ChoiceMode = "auto"
    allowed: tuple[str, ...] | None = None  # None allows all
    is_named: bool = False  # the request named the tool to call, which on every API asks for one call only

    @staticmethod
    def from_names(*names: str) -> "ToolChoice":
        return ToolChoice("required", names, is_named=True)


AUTO_TOOL_CHOICE = ToolChoice()
_CHOICES_BY_MODE = {"auto": AUTO_TOOL_CHOICE, "none": ToolChoice("none"), "required": ToolChoice("required")}


class ToolSet:
    """The tools that may be called, by name."""

    def __init__(self, tools: Iterable[Tool] | None, choice: ToolChoice | WireToolChoice) -> None:
        declared = {function["name"]: schema for function, schema in _extract_functions(tools, only_functions=False)}
        parsed_choice = choice if isinstance(choice, ToolChoice) else _parse_tool_choice(_convert_sdk_object(choice))
        allowed = () if parsed_choice.mode == "none" else parsed_choice.allowed
        self.is_restricted = allowed is not None
        self._declared = declared
        self._parameters = declared if allowed is None else _select_tools(allowed, declared)
        self._schemas: dict[str, Schema] = {}

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def resolve_name(self, written_name: str, *, exact: bool) -> str | None:
        """Return the offered tool that `written_name` refers to, or None.

        Unless `exact`, ignore a namespace, letter case, and `-` against `_`.
        """
        if written_name in self._parameters:
            return written_name
        if exact or written_name in self._declared:
            return None
        suffixes = [written_name[match.end() :] for match in _NAMESPACE_END.finditer(written_name)]
        for suffix in suffixes:
            if suffix in self._parameters:
                return suffix
        for variant in (written_name, *suffixes):
            candidates: list[str] = [name for name in self._declared if _fold_name(name) == _fold_name(variant)]
            if len(candidates) == 1 and candidates[0] in self._parameters:
                return candidates[0]
        return None

    def get_schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema(self._parameters[name])
        return self._schemas[name]


def _fold_name(name: str) -> str:
    return name.lower().replace("-", "_")


def convert_to_chat_tools(tools: Iterable[Tool] | None, *, only_functions: bool = True) -> list[dict[str, Any]]:
    """Validate tools in the Chat, Responses, Anthropic or MCP format, and convert them to the Chat format.

    If `only_functions` is false, accept every tool that a parser accepts, and skip the built-in ones.
    """
    result = []
    for function, schema in _extract_functions(tools, only_functions=only_functions):
        fields = {key: function[key] for key in function if key in ("name", "description", "parameters", "strict")}
        result.append({"type": "function", "function": fields if schema is None else {**fields, "parameters": schema}})
    return result


def _extract_functions(tools: Iterable[Tool] | None, *, only_functions: bool) -> list[tuple[Tool, Tool | None]]:
    """Return each function with its schema. Unless `only_functions`, skip built-in tools, which have no name."""
    if tools is None:
        return []
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise ValueError(f"tools must be a list, not {type(tools).__name__}")
    functions = []
    for index, raw_tool in enumerate(tools):
        tool = raw_tool if type(raw_tool) is dict else _convert_sdk_object(raw_tool)
        type_name = tool.get("type") if isinstance(tool, _MAPPING_TYPES) and not only_functions else None
        function = (
            tool.get("custom" if type_name == "custom" else "function", tool)
            if isinstance(tool, _MAPPING_TYPES)
            else None
        )
        if not isinstance(function, _MAPPING_TYPES):
            raise ValueError(f"tools[{index}] must be an object that describes a function")
        name = function.get("name")
        if type_name == "namespace":
            functions += _extract_functions(tool.get("tools"), only_functions=False)
            continue
        if name is None and isinstance(type_name, str) and type_name not in ("function", "custom"):
            continue
        if not name or not isinstance(name, str):
            raise ValueError(f"tools[{index}] has no function name")
        schema = function.get("parameters")
        if schema is None:
            schema = function.get(
                "input_schema", function.get("inputSchema", CUSTOM_TOOL_SCHEMA if type_name == "custom" else None)
            )
        if schema is not None and not isinstance(schema, _MAPPING_TYPES):
            raise ValueError(f"the parameters of tools[{index}] ({name}) must be a JSON Schema object")
        functions.append((function, schema))
    return functions


def _convert_sdk_object(value: Any) -> Any:
    """Convert an SDK object to the dict that the SDK would send. Return any other `value` unchanged."""
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, exclude_none=True)
    return value.to_dict() if hasattr(value, "to_dict") else value


def _parse_tool_choice(choice: WireToolChoice) -> ToolChoice:
    if choice is None:
        return AUTO_TOOL_CHOICE
    if isinstance(choice, str) and choice in _CHOICES_BY_MODE:
        return _CHOICES_BY_MODE[choice]
    if isinstance(choice, Mapping):
        type_name = choice.get("type")
        if type_name in ("auto", "any", "none"):  # Anthropic's format
            return _CHOICES_BY_MODE["required" if type_name == "any" else type_name]
        allowed_tools = choice.get("allowed_tools", choice)  # Chat Completions nests the list, and Responses does not
        try:
            if isinstance(allowed_tools, Mapping) and "tools" in allowed_tools:
                mode: ChoiceMode = "required" if allowed_tools.get("mode") == "required" else "auto"
                return ToolChoice(mode, _get_tool_names(allowed_tools["tools"]))
            if names := _get_tool_names([choice]):
                return ToolChoice.from_names(*names)
        except ValueError:
            pass  # that error names `tools`, but the invalid argument is `tool_choice`
    raise ValueError(f"tool_choice must be 'auto', 'none', 'required' or a named tool, not {choice!r}")


def _get_tool_names(tools: Any) -> tuple[str, ...]:
    return tuple(function["name"] for function, _ in _extract_functions(tools, only_functions=False))


def _select_tools(names: tuple[str, ...], declared: Mapping[str, Tool | None]) -> dict[str, Tool | None]:
    for name in names:
        if name not in declared:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    return {name: declared[name] for name in names}
