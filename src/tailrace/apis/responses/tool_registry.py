"""Converts a Responses request's tools and `tool_choice` to the functions that the model sees and may call."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from tailrace.apis.request_fields import AllowedTools, drop_nulls, reject_fields, validate_tools
from tailrace.apis.request_limits import MAX_ENTRIES, MAX_NAME_LENGTH, BoundedList, check_count
from tailrace.apis.responses.tool_mapping import (
    TOOL_SEARCH_NAME,
    ClientTool,
    flatten_tool_name,
    index_tools_by_flat_name,
    is_client_search,
)
from tailrace.apis.serialization import convert_value
from tailrace.errors import RequestError
from tailrace.parsing.events import Notice
from tailrace.parsing.tools import CUSTOM_TOOL_SCHEMA, ChoiceMode, Tool, ToolChoice
from tailrace.prompts.history_repair import join_paragraphs

_Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
_TOOL_ITEM_TYPES = ("additional_tools", "tool_search_output")  # input item types


class TypeField(Struct):
    """Decodes only `type`. Items and tools are decoded in two steps, since an unknown type may have any fields."""

    type: str | None = None


class ToolList(Struct):
    tools: BoundedList[dict[str, Any]] | None = None


class ToolNamespace(Struct):
    name: _Name
    description: str | None = None
    tools: BoundedList[dict[str, Any]] | None = None


class FunctionTool(Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Struct):
    name: _Name
    description: str | None = None
    format: InputFormat | None = None


class _ToolReference(Struct):
    name: str
    namespace: str | None = None


class _ToolUpdateEntry(Struct):
    definition: dict[str, Any] | None = None
    reference: dict[str, Any] | None = None


class _ToolUpdate(Struct):
    replace: BoundedList[_ToolUpdateEntry] | None = None
    add: BoundedList[_ToolUpdateEntry] | None = None
    remove: BoundedList[dict[str, Any]] | None = None


class ToolRegistry:
    """All tools of a request, from `tools` and from input items. A later definition replaces an earlier one.

    A `configuration_update` item can disable a tool. Its definition is kept, since a later update may refer to it.
    """

    def __init__(
        self,
        tools: list[dict[str, Any]] | None,
        items: list[dict[str, Any]],
        first_index: int = 0,
        field: str = "input",
    ) -> None:
        self.definitions: list[dict[str, Any]] = []  # the original definitions, without built-in tools
        self.notices: list[Notice] = []
        self.strict_names: set[str] = set()  # flat names
        self.names_by_item_path: dict[str, list[str]] = {}  # flat names, by input item path
        self._tool_count = 0
        self._functions: dict[str, dict[str, Any]] = {}
        self._namespaces: dict[str, str | None] = {}  # by flat name
        self._names_by_namespace: defaultdict[str | None, set[str]] = defaultdict(set)
        self._enabled_names: set[str] = set()
        self._add_tools(tools, "tools")
        for index, item in enumerate(items, first_index):
            if item.get("type") in _TOOL_ITEM_TYPES:
                path, start_index = f"{field}[{index}]", len(self.definitions)
                self._add_tools(convert_value(item, ToolList, path).tools, f"{path}.tools")
                self.names_by_item_path[path] = list(index_tools_by_flat_name(self.definitions[start_index:]))
            elif item.get("type") == "configuration_update" and item.get("tools") is not None:
                path = f"{field}[{index}].tools"
                self._apply_update(convert_value(item["tools"], _ToolUpdate, path), path)

    def get_functions(self) -> tuple[Tool, ...]:
        return validate_tools(function for name, function in self._functions.items() if name in self._enabled_names)

    def _apply_update(self, update: _ToolUpdate, path: str) -> None:
        if update.replace is not None:
            self._enabled_names.clear()
        for index, reference in enumerate(update.remove or ()):
            self._enabled_names -= self._resolve_reference(reference, f"{path}.remove[{index}]")
        for field_name, entries in (("replace", update.replace), ("add", update.add)):
            for index, entry in enumerate(entries or ()):
                entry_path = f"{path}.{field_name}[{index}]"
                if entry.definition is not None:
                    self._add_definition(entry.definition, f"{entry_path}.definition")
                elif entry.reference is not None:
                    self._enabled_names |= self._resolve_reference(entry.reference, f"{entry_path}.reference")
                else:
                    raise RequestError(f"{entry_path}: a definition or a reference is required", param=entry_path)

    def _resolve_reference(self, tool: dict[str, Any], path: str) -> set[str]:
        """Return the flat names that `tool` refers to, none for a built-in tool. An undefined name is rejected."""
        tool_type = convert_value(tool, TypeField, path).type
        if tool_type not in (None, "function", "custom", "namespace"):
            return {TOOL_SEARCH_NAME} if tool_type == "tool_search" else set()
        reference = convert_value(tool, _ToolReference, path)
        if tool_type == "namespace":
            names = self._names_by_namespace.get(reference.name)
        else:
            name = flatten_tool_name(reference.name, reference.namespace)
            names = {name} if name in self._functions else None
        if names is None:
            raise RequestError(f"{path}: no earlier definition is named {reference.name!r:.100}", param=path)
        self._count_tools(len(names))
        return names

    def _count_tools(self, count: int) -> None:
        self._tool_count += count
        check_count(self._tool_count, MAX_ENTRIES, "tools", "tools")

    def _add_tools(self, tools: list[dict[str, Any]] | None, path: str) -> None:
        for index, tool in enumerate(tools or ()):
            self._add_definition(tool, f"{path}[{index}]")

    def _add_definition(self, tool: dict[str, Any], path: str) -> None:
        if tool.get("type") == "namespace":
            self.definitions.append(tool | {"tools": self._add_namespace(tool, path)})
        elif self._add_tool(tool, path):
            self.definitions.append(tool)

    def _add_namespace(self, tool: dict[str, Any], path: str) -> list[dict[str, Any]]:
        """Register a namespace and return its accepted tools. Its description can be long, so only the first has it."""
        namespace = convert_value(tool, ToolNamespace, path)
        description_prefix = (
            namespace.description and f"All {flatten_tool_name('*', namespace.name)} tools: {namespace.description}"
        )
        members: list[dict[str, Any]] = []
        self._names_by_namespace.setdefault(namespace.name, set())
        for index, member in enumerate(namespace.tools or ()):
            if self._add_tool(
                member, f"{path}.tools[{index}]", namespace.name, None if members else description_prefix
            ):
                members.append(member)
        return members

    def _add_tool(
        self, tool: dict[str, Any], path: str, namespace: str | None = None, description_prefix: str | None = None
    ) -> bool:
        """Register a tool and return True, or return False for a built-in tool, which this server cannot execute."""
        self._count_tools(1)
        match convert_value(tool, TypeField, path).type:
            case "function" | None:
                function = convert_value(tool, FunctionTool, path)
            case "custom":
                function = self._convert_custom_tool(convert_value(tool, CustomTool, path), path)
            case "tool_search" if is_client_search(tool):
                function = convert_value(tool | {"name": TOOL_SEARCH_NAME}, FunctionTool, path)
            case built_in:
                self.notices.append(Notice("tool_skipped", f"{path}: {built_in}"))
                return False
        name = flatten_tool_name(function.name, namespace)
        if self._namespaces.setdefault(name, namespace) != namespace:
            raise RequestError(f"{path}.name: the model would see two tools as {name!r}", param=f"{path}.name")
        description = join_paragraphs(description_prefix or "", function.description or "") or None
        definition = {"name": name, "description": description, "parameters": function.parameters}
        self._functions[name] = drop_nulls(definition)
        self._names_by_namespace[namespace].add(name)
        self._enabled_names.add(name)
        if function.strict:
            self.strict_names.add(name)
        else:
            self.strict_names.discard(name)
        return True

    def _convert_custom_tool(self, custom: CustomTool, path: str) -> FunctionTool:
        description = custom.description or ""
        if (grammar := custom.format) and grammar.definition:
            message = f"The grammar of {custom.name} was shown to the model, but the input was not constrained to it."
            self.notices.append(Notice("not_applied", f"{path}.format", message))
            rule = f"The input must match this {grammar.syntax or 'formal'} grammar:\n{grammar.definition}"
            description = join_paragraphs(description, rule)
        return FunctionTool(custom.name, description, CUSTOM_TOOL_SCHEMA)


def read_tool_choice(tool_choice: ChoiceMode | dict[str, Any] | None, tools: Mapping[str, ClientTool]) -> ToolChoice:
    if not isinstance(tool_choice, dict):
        return ToolChoice(tool_choice or "auto")
    if tool_choice.get("type") == "allowed_tools":
        return convert_value(tool_choice, AllowedTools, "tool_choice").to_tool_choice(
            "tool_choice", _ToolNameResolver(tools).resolve_names
        )
    names = _ToolNameResolver(tools).resolve_names(tool_choice, "tool_choice")
    reject_fields(("tool_choice.type", not names, "only a function, a custom tool or a namespace can be chosen"))
    return ToolChoice.from_names(*names)


class _ToolNameResolver:
    """Resolves the tool references in a `tool_choice` to flat names."""

    def __init__(self, tools: Mapping[str, ClientTool]) -> None:
        self._tools = tools
        self._search_names = [name for name, tool in tools.items() if tool.kind == "search"]
        self._by_namespace: defaultdict[str | None, list[str]] = defaultdict(list)
        self._by_unqualified_name: defaultdict[str, list[str]] = defaultdict(list)
        for name, tool in tools.items():
            self._by_namespace[tool.namespace].append(name)
            self._by_unqualified_name[tool.name].append(name)

    def resolve_names(self, tool: dict[str, Any], path: str) -> list[str]:
        """Return the flat names that `tool` refers to. The list is empty for a built-in tool."""
        tool_type = convert_value(tool, TypeField, path).type
        if tool_type not in (None, "function", "custom", "namespace"):
            return self._search_names if tool_type == "tool_search" else []
        reference = convert_value(tool, _ToolReference, path)
        if tool_type == "namespace":
            return self._by_namespace[reference.name] or [reference.name]
        flat_name = flatten_tool_name(reference.name, reference.namespace)
        if reference.namespace or flat_name in self._tools:
            return [flat_name]
        candidates = self._by_unqualified_name[reference.name]
        reject_fields(
            (f"{path}.namespace", len(candidates) > 1, f"required, as several namespaces have a {reference.name!r}")
        )
        return candidates or [flat_name]
